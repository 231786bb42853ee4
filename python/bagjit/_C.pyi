# Each function from `pool` to `read_tables` gives None for a call left to the operators:
# see csrc/eager/calls.hpp. The rest raise their errors: see csrc/owned/calls.hpp.

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

class TooLarge(RuntimeError):
    """A size is past a limit, as when a step has more ids than an id map has rows."""

def connect(
    tensor_class: type,
    parameter_class: type,
    fp32: torch.dtype,
    bf16: torch.dtype,
    fp16: torch.dtype,
    fp64: torch.dtype,
    put: Callable[[Tensor], None],
    take: Callable[[], Tensor],
    direct: bool,
    /,
) -> None: ...
def pool(
    plan: str | None,
    tensors: Sequence[Tensor | None],
    # If a tensor needs a gradient, attach(plan, results, *tensors) gives the results theirs.
    attach: Callable[..., tuple[Tensor, ...]] | None,
    /,
) -> tuple[Tensor, ...] | None: ...
def is_watched(python: object) -> bool: ...
def look_up(
    python: object,
    watchers: object,
    obstacles: object,
    module: torch.nn.Module,
    pools: bool,
    indices: Tensor,
    bags: Tensor | None,
    weights: Tensor | None,
    /,
) -> Tensor | None: ...
def call_by_threads(
    count_threads: Callable[[], int],
    current_frames: Callable[[], object],
    waits: tuple[object, ...],  # code objects
    while_others_wait: Callable[..., Any],
    otherwise: Callable[..., Any],
    /,
    *arguments: object,
) -> Any: ...
def pool_backward(
    plans: str,
    tensors: Sequence[Tensor | None],
    grads: Sequence[Tensor | None],
    needed: Sequence[bool],
    /,
) -> tuple[Tensor | None, ...] | None: ...
def total(integers: Tensor, /) -> int | None: ...
def read_tables(
    modules: Iterable[torch.nn.Module],
    reading_of: Callable[[type[torch.nn.Module]], tuple[object, ...] | None],
    /,
) -> tuple[tuple[object, ...], tuple[Tensor, ...]] | None:
    """A key that stands for the modules' settings; their weights, and then their other tensors."""

def require_values(*tensors: object) -> None:
    """Raises for a tensor whose storage has shrunk, on which PyTorch's operators may crash."""

def part_of_rows(rows: Tensor, values: Tensor, /) -> object: ...
def rows_of_part(part: object, /) -> Tensor:
    """Its lookups as int64 rows, which may be changed, to `NO_ROW` too."""

def sum_parts(parts: list[object], rows: int, width: int, /) -> tuple[Tensor, Tensor]: ...
def add_parts(parts: list[object], dense: Tensor, /) -> None: ...
def record(
    python: object,
    plans: str,
    tensors: Sequence[Tensor | None],
    grads: Sequence[Tensor | None],
    needed: Sequence[bool],
    /,
) -> tuple[list[Tensor | None], tuple[bool, ...]]: ...
def deposit(
    python: object,
    tables: Sequence[Tensor | None],
    gradients: list[Tensor | None],
    may_write: bool,
    waiting: list[Tensor | None] | None,
    /,
) -> bool: ...
def deposit_sparse(
    python: object, tables: Sequence[Tensor | None], gradients: Sequence[Tensor | None], /
) -> list[Tensor | None]: ...
def clear_gradients(python: object, groups: tuple[dict[str, Any], ...], /) -> None: ...
def new_round() -> object: ...
def close_round(round: object, forgets: bool, /) -> None: ...
def reached_calls(
    calls: list[Any], grads: Sequence[Tensor | None], keeps_graph: bool, /
) -> tuple[str, list[Tensor], list[Tensor]]:
    """The plans, tensors and gradients of those that have a gradient."""

def is_due_to_fold(record: object, /) -> bool: ...
def moments_of(rule: str, /) -> tuple[int, int]:
    """The floats in each, for a row of two columns."""

def step(python: object, groups: tuple[object, ...], settings: tuple[object, ...], /) -> None: ...

# The fields of Rules in bagjit/_ids/_state.py, and the first five of Moves in _moves.py.
_Rules = tuple[int, int, int | None, bool, int | None]
_Moves = tuple[Tensor, Tensor, int, int, Tensor]

def new_id_state(rules: _Rules, /) -> Tensor: ...
def convert_id_state(state: Tensor, rules: _Rules, /) -> tuple[Tensor, _Moves]: ...
def assign_ids(id_map: object, ids: Tensor, padding: int | None, /) -> tuple[Tensor, int, Tensor]:
    """The rows of the ids, how many of them are new, and the evicted ids."""

def remove_ids(id_map: object, ids: Tensor, /) -> _Moves | None: ...
def expire_ids(id_map: object, steps: int, /) -> _Moves | None: ...
def attach_id_map(state: Tensor, /) -> object: ...
def save_id_map(id_map: object, state: Tensor, /) -> None: ...
def id_map_ids(id_map: object, /) -> Tensor: ...
def id_map_counts(id_map: object, /) -> tuple[int, int, int, int]: ...
def end_step(id_map: object, /) -> None: ...
def translate(
    ids: Tensor,
    bags: Tensor | None,
    form: int,
    limits: tuple[int | None, ...],  # by feature: its table's rows, -1 for any, or None if mapped
    # Each map, its padding id, its features and, to admit ids: the weight, whether it may evict,
    # the seed, the deviation, and whether a free row gets new values too.
    tables: tuple[
        tuple[object, int | None, tuple[int, ...], tuple[Tensor, bool, int, float, bool] | None],
        ...,
    ],
    only_checks: bool,
    /,
) -> tuple[Tensor, list[int], list[tuple[Tensor, int, bytearray, bytearray, Tensor] | None]]:
    """The rows of the ids, and the features' bounds in them.

    Then for each table: the rows with a new id, how many of the first of those were free, the
    bytes of a few of the others before and after, and the evicted ids.
    """

def renumber_rows(lookups: Tensor, rows: Tensor, new_rows: Tensor | None, /) -> None:
    """Turns each lookup of one of these rows into one of its new row, or else of no row.

    It works in place, with no new version. With `new_rows` the rows must ascend.
    """

def new_exporter() -> object: ...
def save_model_file(
    exporter: object | None,
    path: bytes,
    tables: tuple[tuple[Any, ...], ...],
    features: tuple[tuple[Any, ...], ...],
    encoded_attachments: tuple[tuple[bytes, bytes], ...],
    attachments: dict[str, bytes],
    delta: bool,
    /,
) -> tuple[int, int]:
    """The version, and the rows of a delta. bagjit/serving/_contents.py has the fields."""

def open_model_file(
    paths: tuple[bytes, ...], huge_pages: bool, /
) -> tuple[object, int, list[tuple[Any, ...]], list[tuple[Any, ...]], dict[str, bytes]]:
    """Of a model and its deltas: its memory's owner, version, tables, features and attachments."""

def open_limited_model(path: bytes, limit: int, output: int, weights: int | None, /) -> object:
    """The last two are the codes of the signature's formats."""

def run_limited_model(
    model: object,
    inputs: tuple[tuple[Tensor | None, ...], ...],  # indices, offsets, lengths, weights and choices
    outputs: tuple[Tensor, ...] | None,  # the pooled one and the sequences, or None to prefetch
    /,
) -> None: ...
def score_limited_model(
    model: object,
    feature: int,
    indices: Tensor | None,  # None scores every row
    offsets: Tensor | None,
    queries: Tensor,
    scores: Tensor,  # one row, if there are indices
    /,
) -> None: ...
def update_limited_model(model: object, path: bytes, /) -> None: ...
def limited_model_state(model: object, /) -> tuple[int, list[int], tuple[int, int, int, float]]:
    """Its version, each feature's rows, and its cache's counts."""

def limited_attachments(model: object, /) -> dict[str, bytes]: ...
