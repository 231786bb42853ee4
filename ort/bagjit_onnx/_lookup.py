"""What a value of the graph is known to be: one feature of the operator."""

from dataclasses import dataclass

from bagjit_onnx._graphs import FLOATS, Shape
from bagjit_onnx._terms import Term

MAX_WIDTH, MAX_ROWS = 65_536, 2**32 - 1


class Declined(Exception):
    """A pattern nearly fits. The message says why it stays."""


@dataclass(frozen=True)
class Lookup:
    """Its value has the shape `dims`, then as many axes of size 1 as `rank` leaves, then a row."""

    table: Term
    indices: Term
    dims: Shape  # of its bags
    rank: int
    dtype: int
    pooling: str = "none"
    form: str = "each"
    bags: Term | None = None
    weights: Term | None = None  # one for each index
    keep: Term | None = None  # whether each index counts
    padding_idx: int = -1
    empty: float = 0.0  # what a bag without rows gives

    @property
    def width(self) -> int:
        assert self.table.tensor is not None
        return int(self.table.tensor.dims[1])

    @property
    def outer(self) -> int:
        """From this axis up to the row's, each has the size 1."""
        return max((axis + 1 for axis, size in enumerate(self.dims) if size != 1), default=0)

    def batch(self, rank: int) -> Shape:
        return (*self.dims, *[1] * rank)[:rank]


def require_table(table: Term) -> None:
    if table.tensor is None:
        raise Declined("its table is an input or is computed, so it may change between runs")
    if table.dtype not in FLOATS:
        raise Declined("its table is not of float32, float16 or bfloat16")
    dims = table.tensor.dims
    if len(dims) != 2 or not (0 < dims[0] <= MAX_ROWS and 0 < dims[1] <= MAX_WIDTH):
        raise Declined(f"its table must have two axes, some rows and a width of 1 to {MAX_WIDTH}")
