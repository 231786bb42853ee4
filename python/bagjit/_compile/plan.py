"""What one call of `bagjit::pool_many` does with its list of tensors.

The operator gets it as text, which costs a call far less than a list of integers would, and
csrc/fused/ reads that. Exported programs hold it, so a change needs a new `_VERSION`.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

ABSENT = -1
_VERSION = 2
_OUTPUT_TYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64


class Array(NamedTuple):
    """Indices or offsets: a whole tensor, or rows or columns of a matrix."""

    tensor: int
    dim: int = ABSENT
    start: int = 0
    length: int = ABSENT  # which drops the dimension

    def within(self, tensor: Tensor) -> Tensor:
        if self.dim == ABSENT:
            return tensor
        if self.length == ABSENT:
            return tensor.select(self.dim, self.start)
        return tensor.narrow(self.dim, self.start, self.length)


class Lookup(NamedTuple):
    """`indices` and `bags` are positions among the arrays, and other tensors among the tensors."""

    number: int  # among the graph's lookups, for errors
    table: int
    row_map: int
    layout: int  # these three are for a quantized table
    format: int
    width: int
    indices: int
    bags: int
    sample_weights: int
    form: int
    pooling: int
    padding_idx: int
    sparse: int
    by_freq: int

    def width_in(self, table: Tensor) -> int:
        return table.shape[1] if self.format == ABSENT else self.width


class Block(NamedTuple):
    """Lookups whose rows lie side by side in one result. Its winners, if kept, are the next."""

    dtype: torch.dtype
    keeps_winners: bool
    lookups: list[Lookup]


class Plan(NamedTuple):
    arrays: list[Array]
    blocks: list[Block]


def encode(plan: Plan) -> str:
    integers = [_VERSION, len(plan.arrays), *itertools.chain(*plan.arrays)]
    for dtype, keeps_winners, lookups in plan.blocks:
        integers += _OUTPUT_TYPES.index(dtype), keeps_winners, len(lookups)
        integers += itertools.chain(*lookups)
    return " ".join(str(int(integer)) for integer in integers)


def decode(text: str) -> Plan:
    integers = map(int, text.split())
    if next(integers) != _VERSION:
        raise RuntimeError(
            "this bagjit cannot read the plan of the lookups: capture the model again"
        )

    def take(fields: tuple[str, ...]) -> list[list[int]]:
        return [list(itertools.islice(integers, len(fields))) for _ in range(next(integers))]

    arrays = list(map(Array._make, take(Array._fields)))
    blocks = []
    for dtype in integers:
        keeps_winners = bool(next(integers))
        lookups = list(map(Lookup._make, take(Lookup._fields)))
        blocks.append(Block(_OUTPUT_TYPES[dtype], keeps_winners, lookups))
    return Plan(arrays, blocks)
