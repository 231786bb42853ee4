"""One step of a fused optimizer, as one call of the operator (see csrc/train.cpp)."""

import itertools
import math
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from bagjit._extension._ops import library, ops
from bagjit._gradients import _data_parallel, _holders
from bagjit._gradients._grad_tensor import RecordedGradient
from bagjit._gradients._snapshot import encode_tables
from bagjit._gradients._terms import Record, add_parts_to_ordinary, all_rows, record_of, shard_of
from bagjit._operations._lookups import Part, batch_of_rows
from bagjit._pytorch._handback import FP32_OR_LESS
from bagjit.optim import _settings, _state
from bagjit.optim._settings import REALS, Group, Settings

# A parameter, its position among all the optimizer's, its group, and its gradient.
Update = tuple[Tensor, int, Group, Record]

library.impl("train_step", torch.library.fallthrough_kernel, "Autograd")


class Step:
    """Its constructor checks the settings and the gradients, and changes no parameter."""

    def __init__(
        self, rule: str, groups: list[Group], states: dict[Tensor, Any], skipped: Container[int]
    ) -> None:
        self._states = states
        self.stepped: list[Tensor] = []
        self.dense_table: Tensor | None = None  # one that was looked up, and has a dense gradient
        self._agreed_tables = _data_parallel.agreed_tables()
        updates, first = [], 0
        for group in groups:
            _settings.check(group, rule)
            updates.append(self._updates_of(group, first))
            first += len(group["params"])

        norm = 0.0
        if any(group["max_grad_norm"] is not None for group in groups):
            for *_, record in itertools.chain(*updates):
                if record.ordinary is not None:
                    _state.require_values(record.ordinary, "a gradient")
            norm = math.hypot(*(record.norm(2).item() for own in updates for *_, record in own))

        # The library takes all parameters that share their settings at once: nearly always, all.
        self._calls: dict[Settings, list[Update]] = {}
        for group, own in zip(groups, updates, strict=True):
            if skipped:
                own = [update for update in own if id(update[0]) not in skipped]
            self._add_group(group, own, norm)

    def _updates_of(self, group: Group, first: int) -> list[Update]:
        updates = []
        for position, parameter in enumerate(group["params"], first):
            gradient = parameter.grad
            if gradient is None:
                continue
            _state.check_trainable(parameter, group)
            if type(gradient) is RecordedGradient and id(parameter) not in self._agreed_tables:
                record = gradient.record
            else:
                record = self._ordinary_record(parameter, gradient)
            if record.every_row and group["lr"] != 0 and _holders.is_looked_up(parameter):
                self.dense_table = parameter
                _holders.expect_dense(parameter, True)
            updates.append((parameter, position, group, record))
        return updates

    def _ordinary_record(self, parameter: Tensor, gradient: Tensor) -> Record:
        if isinstance(gradient, RecordedGradient):
            if gradient.record.dense is None:  # the wrapper has not averaged it
                return gradient.record
            gradient = gradient.record.dense
        shape, shard = _state.as_rows(parameter.shape), shard_of(parameter)
        if gradient.dtype not in FP32_OR_LESS or not (
            gradient.is_sparse or gradient.is_contiguous()
        ):
            _state.require_values(gradient, "a gradient")
        if gradient.dtype not in FP32_OR_LESS:  # by the parameter's grad_dtype
            gradient = gradient.float()
        if gradient.shape != shape:
            gradient = gradient.to_dense().reshape(shape)
        is_averaged_table = self._agreed_tables.get(id(parameter), _holders.is_averaged(parameter))
        if is_averaged_table and not gradient.is_sparse:
            return Record(shape, [], shard, dense=gradient)  # no rank looked up its rows of zeros
        return record_of(gradient, shard)

    def _add_group(self, group: Group, updates: list[Update], norm: float) -> None:
        limit, clip = group["max_grad_norm"], group["clip"]
        shrink = 1.0 if limit is None else min(limit / (norm + 1e-6), 1.0)
        dampens = bool(group.get("dampening"))
        by_scale: dict[tuple[float, bool, bool], list[Update]] = {}
        for update in updates:
            parameter, position, _, record = update
            if record.dense is not None or record.scale < 0:
                record = record.unscaled()
                update = parameter, position, group, record
            clamps = clip is not None and record.scale != 0 and not record.shard.clamped
            if clamps and record.folded:
                raise RuntimeError(
                    f"clip = {clip}: must be set before backward, since the accumulated gradients "
                    "of the bags have been summed"
                )
            # As in PyTorch, a momentum starts as the whole gradient, whenever it is turned on.
            undamped = dampens and "first_moment" not in self._states.get(parameter, ())
            by_scale.setdefault((record.scale, clamps, undamped), []).append(update)
        for (scale, clamps, undamped), own in by_scale.items():
            if not math.isfinite(scale * shrink * norm):
                raise RuntimeError("the gradients' norm is not finite, so it cannot be clipped")
            # The kernel clamps before it scales.
            settings = _settings.encode(group, scale * shrink, clip / scale if clamps else None)
            if undamped:
                settings = settings._replace(dampening=0.0)
            self._calls.setdefault(settings, []).extend(own)

    def take(self) -> None:
        """If it fails part of the way, `stepped` lists the parameters that have changed."""
        calls = list(self._calls.items())
        if not calls:
            return
        if len(calls) > 1:  # the largest first, so that the others find their working memory there
            calls.sort(key=lambda call: -sum(_lookup_count(update[3]) for update in call[1]))

        tables: list[Tensor] = []
        parameters, copied = [], []
        changed_states: dict[int, dict[str, Tensor]] = {}  # for the tables that do step
        first_moments, second_moments, low_halves, steps, dense_gradients = [], [], [], [], []
        places: list[int] = []
        integers: list[float] = []
        reals: list[float] = []
        arrays, layouts = [], []
        last_group, dtype = None, None
        for settings, updates in calls:
            if settings.clip < 0:
                _join_dense_terms(updates)
            parts_by_table = []
            for parameter, position, group, record in updates:
                table = parameter
                if parameter.shape != record.shape:
                    if not parameter.is_contiguous():
                        _state.require_values(parameter, "a parameter")
                    table = parameter.detach().reshape(record.shape)
                    if table.data_ptr() != parameter.data_ptr():  # its strides made a copy
                        copied.append((len(tables), table))
                state = self._states.get(parameter, {})
                if group is not last_group or parameter.dtype is not dtype:
                    last_group, dtype = group, parameter.dtype
                    used = _state.arrays_of(group["rule"], group, dtype)
                new = _state.lacking(group["rule"], parameter, state, used)
                if new or ("low_half" in state and "low_half" not in used):
                    state = changed_states[len(tables)] = state | new
                    if "low_half" not in used:
                        state.pop("low_half", None)  # they would belong to weights that move on
                parameters.append(parameter)
                tables.append(table)
                first_moments.append(state["first_moment"] if "first_moment" in used else None)
                second_moments.append(state.get("second_moment"))
                low_halves.append(state.get("low_half"))
                steps.append(state["step"])
                shard = shard_of(parameter)
                places += position if shard.table_id is None else shard.table_id, shard.first_row
                parts, dense = record.parts, record.ordinary
                if parts and dense is not None:
                    parts, dense = [*parts, _as_part(dense)], None
                parts_by_table.append(parts)
                dense_gradients.append(dense)
            own_arrays, own_layouts = encode_tables(parts_by_table)
            arrays += own_arrays
            layouts += own_layouts
            integers += len(updates), len(own_arrays), len(own_layouts), *settings[REALS:]
            reals += settings[:REALS]

        count = torch.zeros((), dtype=torch.int64, device="cpu")
        trained = tables, first_moments, second_moments, low_halves, steps, dense_gradients, places
        try:
            ops.train_step.default(*trained, arrays, layouts, integers, reals, count)
        finally:
            self.stepped = parameters[: int(count)]
            for number, state in changed_states.items():
                if number < len(self.stepped):
                    self._states[parameters[number]] = state
            for number, table in copied:
                if number < len(self.stepped):
                    parameters[number].copy_(table.view_as(parameters[number]))
            torch.autograd.graph.increment_version(self.stepped)


def _join_dense_terms(updates: list[Update]) -> None:
    """A table with a dense term alone is stepped in one sweep, with no sorting."""
    records = [
        record
        for *_, record in updates
        if record.ordinary is not None and record.parts and record.ordinary.dtype == torch.float32
    ]
    if records:
        add_parts_to_ordinary(list(dict.fromkeys(records)))  # parameters may share a gradient


def _as_part(gradient: Tensor) -> Part:
    return batch_of_rows(all_rows(gradient.shape), gradient), 0


def _lookup_count(record: Record) -> int:
    return sum(b.lookups.indices.numel() // len(b.lookups.features) for b, _ in record.parts)
