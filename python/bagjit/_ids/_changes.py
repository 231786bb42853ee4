"""Resizing a dynamic table, and giving or taking rows by id."""

import contextlib
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import Module

from bagjit import _C
from bagjit._ids import _optimizers
from bagjit._ids._lock import changing
from bagjit._ids._maps import IdMap, as_ids, as_int64, checked_capacity, keys_of
from bagjit._ids._state import LiveState
from bagjit._pytorch._arguments import require_tensor
from bagjit._pytorch._interrupts import without_interruption

# Every float table with a map, so that a change finds those that are tied.
tables = weakref.WeakKeyDictionary[Module, None]()


def tied_with(table: Module) -> list[Module]:
    """It is among them."""
    keys, weight, tied = keys_of(table), table._parameters.get("weight"), [table]
    for other in (reference() for reference in tables.keyrefs()):
        if other is None or other is table:
            continue
        shares_keys = keys_of(other) is keys
        if shares_keys != (other._parameters.get("weight") is weight):
            raise RuntimeError("two dynamic tables must share both weight and id_map, or neither")
        tied += [other] if shares_keys else []
    return tied


@contextlib.contextmanager
def _change(table: Module, name: str) -> Iterator[tuple[IdMap, Tensor, LiveState]]:
    keys, weight = keys_of(table), table._parameters.get("weight")
    if not isinstance(keys, IdMap):
        raise NotImplementedError(f"{name} needs a table with an id map, and not hashed=True")
    if keys._has_default_row and name != "remove":
        raise RuntimeError(f"{name} would lose the table's default row, which unknown ids read")
    if weight is None:
        raise RuntimeError(f"{name} cannot write a quantized, parametrized or pruned weight")
    if not weight.is_cpu:
        raise RuntimeError(f"{name} needs the weight on the CPU, and it is on {weight.device}")
    if weight.is_shared():
        raise RuntimeError(f"{name} cannot change a weight in shared memory for other processes")
    _C.require_values(weight)
    if len(weight) != keys.capacity:
        raise RuntimeError(f"the weight has {len(weight)} rows: must have {keys.capacity}")
    tied_with(table)
    with changing, without_interruption(), torch.inference_mode(weight.is_inference()):
        keys._current_seed()
        yield keys, weight, keys._tracker.before_change(weight)


def _flat(ids: Tensor) -> Tensor:
    return as_ids(ids).reshape(-1).contiguous()


def assign(table: Module, ids: Tensor, vectors: Tensor, padding: int | None) -> None:
    flat = _flat(ids)
    require_tensor("vectors", vectors)
    with _change(table, "assign") as (keys, weight, state):
        shape = [*ids.shape, weight.shape[1]]
        if list(vectors.shape) != shape or not vectors.is_floating_point():
            raise ValueError(
                f"vectors is {vectors.dtype} of shape {list(vectors.shape)}: must be floats of "
                f"shape {shape}"
            )
        _C.require_values(vectors)
        is_own = vectors.untyped_storage().data_ptr() == weight.untyped_storage().data_ptr()
        values = vectors.detach().to("cpu", weight.dtype, copy=is_own).reshape(len(flat), shape[-1])
        padding = None if padding is None else as_int64(padding, "padding_idx")
        keys._tracker.training.follow_load(weight, state)
        rows, new_ids, evicted = _C.assign_ids(state.handle, flat, padding)
        state.note_own_change()
        if new_ids < len(rows):  # there may be padding, or an id twice
            rows, places = rows.unique(return_inverse=True)
            positions = torch.arange(len(flat), device="cpu")
            last = torch.zeros_like(rows).scatter_reduce_(0, places, positions, "amax")
            rows, values = rows[rows >= 0], values[last[rows >= 0]]
        weight.data.index_copy_(0, rows, values)
        keys._tracker.training.note_assigned(weight, rows)
        keys._tracker.watch.note(weight, state, int(rows[-1]) if len(evicted) else None)
        keys._tracker.evicted.add(evicted)
        keys._tracker.follow_steps(weight)


def remove(table: Module, ids: Tensor) -> None:
    flat = _flat(ids)
    with _change(table, "remove") as (keys, weight, state):
        _optimizers.search(weight)
        keys._tracker.training.follow_load(weight, state)
        keys._tracker.follow(weight, state.moves(_C.remove_ids(state.handle, flat)))
        keys._tracker.follow_steps(weight)


def resize(table: Module, capacity: int) -> None:
    capacity = checked_capacity(capacity)
    with _change(table, "resize") as (keys, weight, state):
        if capacity == keys.capacity:
            return
        tracker = keys._tracker
        _optimizers.search(weight)
        tracker.training.follow_load(weight, state)
        rules = tracker.rules._replace(capacity=capacity)
        resized, moves = state.converted(rules)
        tracker.follow(weight, moves)
        tracker.take_resized(resized, rules)
        tracker.evicted.add(moves.evicted)
        keys.capacity = capacity
        for each in tied_with(table):
            vars(each)["num_embeddings"] = capacity
            each.id_map = keys  # type: ignore[assignment]  # which shows its new buffer
