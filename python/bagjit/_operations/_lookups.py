"""What a call looks up, and how that is encoded for the operators (see csrc/batches.hpp)."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

SUM, MEAN, MAX, NO_POOLING = range(4)
POOLINGS = {"sum": SUM, "mean": MEAN, "max": MAX}
NO_PADDING = -1
TRANSLATED = -(2**40)  # in place of a padding_idx: the indices are the rows of raw ids
NO_ROW, PADDING_ROW = -1, -2  # which such indices may hold
UNPACKED = -1
MAX_WIDTH = 65_536
MAX_LOOKUPS = 2**31 - 1


class Form:
    """How `Lookups.bags` divides the indices."""

    OFFSETS = 0  # B + 1 positions
    STARTS = 1
    LENGTHS = 2
    FIXED = 3  # no `bags`: each row of the indices is one


class Feature(NamedTuple):
    table: int
    pooling: int
    padding_idx: int
    width: int


class Lookups(NamedTuple):
    indices: Tensor
    bags: Tensor | None
    sample_weights: Tensor | None
    form: int
    features: tuple[Feature, ...]


class Batch(NamedTuple):
    """One forward call and the gradient of its output."""

    lookups: Lookups
    grad_output: Tensor
    winners: Tensor | None = None

    def arrays(self) -> list[Tensor | None]:
        indices, bags, sample_weights, _, _ = self.lookups
        return [indices, bags, sample_weights, self.winners, self.grad_output]

    def layout(self, positions: Mapping[int, int] | None = None) -> list[int]:
        """`positions` renumbers the tables, and leaves out those that it lacks."""
        features = self.lookups.features
        if positions is not None:
            features = tuple(Feature(positions.get(f.table, -1), *f[1:]) for f in features)
        return [self.lookups.form, len(features), *codes_of(features)]


# A batch, and the position in it of one table.
Part = tuple[Batch, int]


def read_padding(padding_idx: int) -> int:
    """Marks a padding row that forward reads, as an Embedding's, and that gets no gradient.

    The operators take any negative `padding_idx` for none. This function is its own inverse.
    """
    return -2 - padding_idx


def gradient_padding(padding_idx: int) -> int:
    """A feature's padding as backward takes it."""
    return read_padding(padding_idx) if TRANSLATED < padding_idx < NO_PADDING else padding_idx


def codes_of(features: Sequence[Feature]) -> list[int]:
    return [code for feature in features for code in feature]


def features_of(codes: Sequence[int]) -> tuple[Feature, ...]:
    return tuple(Feature(*codes[first : first + 4]) for first in range(0, len(codes), 4))


def batch_of_rows(rows: Tensor, values: Tensor, padding_idx: int = NO_PADDING) -> Batch:
    """A gradient that is already one vector for each index."""
    feature = Feature(0, NO_POOLING, padding_idx, values.shape[-1])
    return Batch(Lookups(rows, None, None, Form.FIXED, (feature,)), values)


def encode(parts_by_table: Sequence[Sequence[Part]]) -> tuple[list[Tensor | None], list[int]]:
    """The arrays and layouts of one call. A batch that feeds several tables appears once."""
    uses: Counter[tuple[int, int]] = Counter()
    batches: dict[tuple[int, int], tuple[Batch, dict[int, int]]] = {}
    for position, parts in enumerate(parts_by_table):
        for batch, table in parts:
            uses[id(batch), table] += 1
            _, positions = batches.setdefault((id(batch), uses[id(batch), table]), (batch, {}))
            positions[table] = position

    # The library wants one type for all the gradients of a table.
    mixed = any(len({b.grad_output.dtype for b, _ in parts}) > 1 for parts in parts_by_table)
    arrays, layouts = [], []
    for batch, positions in batches.values():
        if mixed:
            batch = batch._replace(grad_output=batch.grad_output.float())
        arrays += batch.arrays()
        layouts += batch.layout(positions)
    return arrays, layouts
