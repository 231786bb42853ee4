"""What a call looks up: the one encoding, which csrc/plan.cpp reads. It imports nothing of ours.

A call is a plan and a list of tensors, which the plan names by position. The tables come first,
with the layouts and row maps of the quantized ones, and then the indices, bags and sample weights.
Outside the forward operators a position may hold None, which is as if the plan said ABSENT.

A plan travels as text, which costs a call far less than a list of integers would. Exported programs
hold it, so a change needs a new `_VERSION`.
"""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

ABSENT = NO_PADDING = UNPACKED = -1
ONE_BAG = -2  # in place of choices: every sample takes the input's one bag
SUM, MEAN, MAX, NO_POOLING = range(4)
POOLINGS = {"sum": SUM, "mean": MEAN, "max": MAX}
UNPOOLED = "none"  # the mode of a table with no bags
MODES = "sum", "mean", "max", UNPOOLED  # by pooling
DENSE, SPARSE, FIRST_TICKET = range(3)  # kinds of gradient: see _operations/_tickets.py
MAX_WIDTH = 65_536
MAX_LOOKUPS = 2**31 - 1

_VERSION = 2
_OUTPUT_TYPES = None, torch.float32, torch.bfloat16, torch.float16, torch.float64


class Form:
    """How bags divide the indices. Without its bags, each of the first three takes rows or ones."""

    OFFSETS = 0  # B + 1 positions
    STARTS = 1
    LENGTHS = 2
    FIXED = 3  # each row of the indices is a bag
    COLUMNS = 4  # each column is a feature, with bags of one


class Feature(NamedTuple):
    """A table, and how it is looked up."""

    table: int
    pooling: int
    padding_idx: int = NO_PADDING
    width: int = 0  # of a quantized table: a float one tells its own
    gradient: int = DENSE
    by_freq: int = False
    translated: int = False  # the indices are raw ids' rows, -1 for none and -2 for padding
    reads_padding: int = False  # as an Embedding does: the row only gets no gradient
    code: int = UNPACKED  # a quantized table's, against which its layout is checked
    layout: int = ABSENT
    row_map: int = ABSENT
    number: int = ABSENT  # among the lookups of a fused graph, for errors


class Array(NamedTuple):
    """Indices or bags: a whole tensor, or rows or columns of a matrix."""

    tensor: int = ABSENT
    dim: int = ABSENT
    start: int = 0
    length: int = ABSENT  # which drops the dimension


class Input(NamedTuple):
    indices: Array
    bags: Array
    sample_weights: int
    form: int


class Block(NamedTuple):
    """Features side by side in one output, with an input each, or with one in the flat layout."""

    dtype: torch.dtype | None  # None for the first table's
    features: tuple[Feature, ...]
    inputs: tuple[Input, ...]
    keeps_winners: bool = False  # which a direct call that trains does anyway
    choices: tuple[int, ...] = ()  # if bags are shared, for each input: its samples' bags

    @property
    def has_max(self) -> bool:
        return any(feature.pooling == MAX for feature in self.features)

    def pairs(self) -> Iterator[tuple[Feature, Input]]:
        return zip(self.features, itertools.cycle(self.inputs))


class Plan(NamedTuple):
    """Its results are each block's output, then the winners of those that keep a max's."""

    tensors: int
    tables: int  # how many of the tensors come before the inputs
    blocks: tuple[Block, ...]
    skips: bool = False  # bad indices, whose count is then the last result. It has no backward
    # The plan is that of one weighted sum, with queries in place of the sample weights, and gives
    # each row times its bag's query. To score every row, the queries stand for the indices too.
    scores: bool = False


class Lookups(NamedTuple):
    """One input with its tensors in hand, and the features that it is for."""

    indices: Tensor
    bags: Tensor | None
    sample_weights: Tensor | None
    form: int
    features: tuple[Feature, ...]


class Scored(NamedTuple):
    indices: Tensor | None  # None for every row
    bags: Tensor | None
    form: int
    feature: Feature


def count_of_bags(indices: Tensor, bags: Tensor | None, form: int) -> int:
    return indices.shape[0] if bags is None else bags.shape[0] - int(form == Form.OFFSETS)


def input_at(indices: int, bags: int, sample_weights: int, form: int) -> Input:
    return Input(Array(indices), Array(bags), sample_weights, form)


def append(tensors: list[Tensor], tensor: Tensor | None) -> int:
    """Adds a tensor to a call, and returns its position."""
    if tensor is None:
        return ABSENT
    tensors.append(tensor)
    return len(tensors) - 1


def call_of(
    tables: Sequence[Tensor],
    lookups: Lookups,
    dtype: torch.dtype | None,
    winners: bool = False,
    choices: Tensor | None = None,
) -> tuple[str, list[Tensor]]:
    """The plan of one block, and its tensors."""
    tensors = list(tables)
    indices, bags, weights = (append(tensors, tensor) for tensor in lookups[:3])
    inputs = (input_at(indices, bags, weights, lookups.form),)
    chosen = () if choices is None else (append(tensors, choices),)
    block = Block(dtype, lookups.features, inputs, winners, chosen)
    return encode(Plan(len(tensors), len(tables), (block,))), tensors


def lookups_in(block: Block, tensors: Sequence[Tensor | None]) -> list[Lookups]:
    """Each of the block's inputs. Those without bags have the form FIXED."""

    def read(position: int, dim: int = ABSENT, start: int = 0, length: int = 0) -> Tensor | None:
        tensor = None if position == ABSENT else tensors[position]
        if tensor is None or dim == ABSENT:
            return tensor
        return tensor.select(dim, start) if length == ABSENT else tensor.narrow(dim, start, length)

    found = []
    for number, own in enumerate(block.inputs):
        indices, bags, weights = read(*own.indices), read(*own.bags), read(own.sample_weights)
        assert indices is not None
        features = block.features if len(block.inputs) == 1 else (block.features[number],)
        if own.form == Form.COLUMNS:
            indices, weights = indices.t(), None if weights is None else weights.t()
        if bags is None and features[0].pooling != NO_POOLING:
            length = indices.shape[1] if indices.ndim == 2 and own.form != Form.COLUMNS else 1
            shape = (indices.numel(), 1) if length == 1 else indices.shape
            indices = indices.reshape(shape)
            weights = None if weights is None else weights.reshape(shape)
        form = Form.FIXED if bags is None else own.form
        found.append(Lookups(indices, bags, weights, form, features))
    return found


def scored_in(block: Block, tensors: Sequence[Tensor | None]) -> Scored:
    (((indices, *_), (bags, *_), queries, form),) = block.inputs
    given = (None if at in (ABSENT, queries) else tensors[at] for at in (indices, bags))
    return Scored(next(given), next(given), form, *block.features)


def choices_in(block: Block, tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Each feature's. None for one that has its own bags, or one bag for all the samples."""
    given = [None if at < 0 else tensors[at] for at in block.choices]
    if len(given) == 1 and (flat := given[0]) is not None and flat.ndim == 2:
        return list(flat)
    return given or [None] * len(block.features)


def encode(plan: Plan) -> str:
    return _text_of(plan) if torch.compiler.is_compiling() else _known_text_of(plan)


def _text_of(plan: Plan) -> str:
    integers = [_VERSION, plan.tensors, plan.tables, plan.skips, plan.scores]
    for dtype, features, inputs, keeps_winners, choices in plan.blocks:
        if dtype not in _OUTPUT_TYPES:
            raise RuntimeError(f"output_dtype = {dtype}: must be a float type")
        integers += _OUTPUT_TYPES.index(dtype), keeps_winners, len(features)
        for feature in features:
            integers += feature
        integers.append(len(inputs))
        for indices, bags, *rest in inputs:
            integers += *indices, *bags, *rest
        integers += len(choices), *choices
    # `index` makes a compiler fix a setting that it would otherwise keep as a symbol.
    return " ".join([str(int(operator.index(integer))) for integer in integers])


_known_text_of = functools.lru_cache(maxsize=1024)(_text_of)


@functools.lru_cache(maxsize=1024)
def decode(text: str) -> Plan:
    integers = map(int, text.split())

    def take(count: int) -> list[int]:
        return list(itertools.islice(integers, count))

    if take(1) != [_VERSION]:
        raise RuntimeError(
            "this bagjit cannot read the plan of the lookups: capture the model again"
        )
    tensors, tables, skips, scores = take(4)
    blocks = []
    for dtype in integers:
        keeps_winners, count = take(2)
        features = tuple(Feature(*take(len(Feature._fields))) for _ in range(count))
        inputs = tuple(
            Input(Array(*take(4)), Array(*take(4)), *take(2)) for _ in range(next(integers))
        )
        choices = tuple(take(next(integers)))
        blocks.append(Block(_OUTPUT_TYPES[dtype], features, inputs, bool(keeps_winners), choices))
    return Plan(tensors, tables, tuple(blocks), bool(skips), bool(scores))


def calls_in(plans: str) -> Iterator[tuple[Plan, int, int]]:
    """Backward takes several calls: their plans with ";" between, and their lists joined.

    Each call's tensors are followed by its winners, and each block has a gradient or None. This
    gives each plan, with the positions of its first tensor and its first gradient.
    """
    first_tensor = first_grad = 0
    for plan in map(decode, plans.split(";")):
        yield plan, first_tensor, first_grad
        first_tensor += plan.tensors + sum(block.has_max for block in plan.blocks)
        first_grad += len(plan.blocks)
