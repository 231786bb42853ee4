"""Keeps a gradient from reaching a row that has got another id since its lookup.

Until it is applied, a gradient is in one of two places: still to be computed, from the rows that
autograd has saved, or in `.grad`.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from bagjit import _C
from bagjit._gradients._grad_tensor import RecordedGradient, as_tensor
from bagjit._gradients._terms import Record
from bagjit._ids._moves import Moves
from bagjit._pytorch._checkpointing import may_copy_saved_tensors
from bagjit._pytorch._torch_private import never_compiled, sparse_entries

_PRUNED_EVERY = 64  # calls


# The memory of its rows, which dies with its backward, every feature's bounds in it, and the
# features of this table.
_Call = tuple[weakref.ref[torch.UntypedStorage], Sequence[int], Sequence[int]]
# The calls whose backward reads the table, by that memory, and whether one of their rows is gone.
_has_lost_rows = weakref.WeakKeyDictionary[torch.UntypedStorage, bool]()
# By anything but training, for each weight's id. A repeated call's `max_norm` raises its version.
row_changes = collections.Counter[int]()


class PendingCalls:
    """The calls of one table that a backward pass may still follow."""

    def __init__(self) -> None:
        self._of_this_step: list[_Call] = []  # no eviction takes their rows
        self._others: list[_Call] = []

    def add(
        self, rows: Tensor, bounds: Sequence[int], features: Sequence[int], is_in_step: bool
    ) -> None:
        calls = self._of_this_step if is_in_step else self._others
        calls.append((weakref.ref(rows.untyped_storage()), bounds, features))
        if len(calls) % _PRUNED_EVERY == 0:
            calls[:] = _alive(calls)

    def awaits_first_backward(self) -> bool:
        return 0 < len(_alive(self._of_this_step)) == len(self._of_this_step)

    def end_step(self) -> None:
        self._others, self._of_this_step = _alive(self._others + self._of_this_step), []

    def forget(self, rows: Tensor) -> None:
        for looked_up in _rows_of(self._others):
            if (memory := looked_up.untyped_storage()) in _has_lost_rows:
                _has_lost_rows[memory] |= bool(torch.isin(looked_up, rows).any())
            _C.renumber_rows(looked_up, rows, None)

    def renumber(self, rows: Tensor, new_rows: Tensor | None) -> None:
        """Unlike an eviction, this may take the rows of the step."""
        for looked_up in _rows_of(self._others + self._of_this_step):
            _C.renumber_rows(looked_up, rows, new_rows)

    def rows_in_need(self, weight: Tensor) -> Tensor:
        """A mask of the rows that have a gradient to come, or one that waits to be applied."""
        needed = _rows_with_gradient(weight)
        for rows in _rows_of(self._others + self._of_this_step):
            needed[rows[rows >= 0]] = True
        return needed


def saving_rows(
    rows: Tensor, factors: Tensor | None, look_up: Callable[..., Tensor], *arguments: object
) -> Tensor:
    """Runs a lookup so that autograd keeps its rows themselves, and no hook's copy of them.

    `factors` are its queries or sample weights, whose gradient needs those rows' values.
    """
    if torch.compiler.is_compiling():  # the map has ended the graph anyway
        return _outside_graph(rows, factors, look_up, *arguments)
    if torch.is_grad_enabled() and may_copy_saved_tensors():
        with torch.autograd.graph.saved_tensors_hooks(_with_changes, _if_unchanged):
            output = look_up(*arguments)
    else:
        output = look_up(*arguments)
    if factors is not None and factors.requires_grad and output.grad_fn is not None:
        _has_lost_rows.setdefault(memory := rows.untyped_storage(), False)
        output.grad_fn.register_prehook(functools.partial(_require_rows, weakref.ref(memory)))
    return output


_outside_graph: Callable[..., Tensor] = never_compiled(saving_rows)


def note_changed_rows(weight: Tensor) -> None:
    """A backward pass that would read the former rows then raises."""
    torch.autograd.graph.increment_version(weight)
    row_changes[id(weight)] += 1


def _with_changes(saved: Tensor) -> tuple[Tensor, int, int]:
    return saved, id(saved), row_changes[id(saved)]


def _if_unchanged(packed: tuple[Tensor, int, int]) -> Tensor:
    """Autograd checks no tensor that a hook has saved."""
    saved, key, changes = packed
    if row_changes[key] != changes:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            "operation: the rows of a dynamic table"
        )
    return saved


@never_compiled
def _require_rows(memory: "weakref.ref[torch.UntypedStorage]", gradients: object) -> None:
    if (alive := memory()) is not None and _has_lost_rows[alive]:
        raise RuntimeError(
            "a dynamic table has evicted an id whose row the gradient of a query or a sample "
            "weight needs: run backward before the table's next call in training mode"
        )


def _alive(calls: list[_Call]) -> list[_Call]:
    return [call for call in calls if call[0]() is not None]


def _rows_of(calls: list[_Call]) -> Iterator[Tensor]:
    for reference, bounds, features in calls:
        if (memory := reference()) is not None:
            rows = torch.empty(0, dtype=torch.int64, device="cpu").set_(memory)
            yield from (rows[bounds[number] : bounds[number + 1]] for number in features)


def _rows_with_gradient(weight: Tensor) -> Tensor:
    """None has one if any value is not finite: GradScaler discards such a gradient."""
    mask = torch.zeros(len(weight), dtype=torch.bool, device="cpu")
    if weight.grad is None:
        return mask
    rows, values = _entries(weight.grad)
    if len(rows) and values.isfinite().all():
        mask[rows[values.reshape(len(rows), -1).any(1)]] = True
    return mask


def gradient_of_rows(weight: Tensor, wanted: Tensor) -> Tensor:
    found = torch.zeros(len(wanted), weight.shape[1], dtype=torch.double, device="cpu")
    if weight.is_leaf and (gradient := weight.grad) is not None:
        rows, values = _entries(gradient.detach())
        for total, row in zip(found, wanted, strict=True):
            total += values[rows == row].sum(0)
    return found


def _entries(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Rows, which may repeat, and their values."""
    if isinstance(gradient, RecordedGradient):
        return gradient.record.sums()
    if gradient.is_sparse:
        (rows, *_), values = sparse_entries(gradient)
        return rows, values
    return torch.arange(len(gradient), device="cpu"), gradient


def clear_gradient(weight: Tensor, rows: Tensor) -> None:
    gradient = weight.grad if weight.is_leaf else None
    if isinstance(gradient, RecordedGradient):
        _clear_record(gradient.record, rows)
    elif gradient is not None:
        fill_rows(gradient.detach(), rows, 0)


def fill_rows(tensor: Tensor, rows: Tensor, value: float) -> None:
    """A sparse tensor takes only zero."""
    if tensor.is_sparse:
        indices, values = sparse_entries(tensor)
        values[torch.isin(indices[0], rows)] = value
    else:
        tensor.index_fill_(0, rows, value)


def _clear_record(record: Record, rows: Tensor) -> None:
    for dense in record.ordinary, record.dense:
        if dense is not None:
            fill_rows(dense, rows, 0)
    for part in record.parts:
        _C.renumber_rows(_C.rows_of_part(part), rows, None)


def moved_gradient(weight: Tensor, moves: Moves) -> Tensor | None:
    """What `.grad` must become. It may be the same tensor."""
    gradient = weight.grad
    if not isinstance(gradient, RecordedGradient):
        return None if gradient is None else moves.follow(gradient)
    record, (rows, new_rows) = gradient.record, moves.changed_rows()
    for part in {id(part): part for part in record.parts}.values():
        _C.renumber_rows(_C.rows_of_part(part), rows, new_rows)
    ordinary, dense = (t if t is None else moves.follow(t) for t in (record.ordinary, record.dense))
    if not moves.resizes:
        return gradient
    shape = torch.Size((moves.capacity, *record.shape[1:]))
    return as_tensor(replace(record, shape=shape, ordinary=ordinary, dense=dense), gradient.dtype)


def replace_values(weight: Tensor, values: Tensor) -> None:
    """With those of another shape. Any earlier graph keeps a node that knows the former shape."""
    if weight.requires_grad and not weight.is_inference():
        get_gradient_edge(weight).node.register_prehook(_refuse_late_gradient)
    # Only a change of type makes PyTorch let go of that node.
    weight.data = values.new_empty(0, dtype=torch.half if values.itemsize > 2 else torch.float)
    weight.data = values


def _refuse_late_gradient(gradients: tuple[Tensor | None, ...]) -> None:
    if gradients[0] is not None:
        raise RuntimeError("a dynamic table was resized between a forward pass and its backward")
