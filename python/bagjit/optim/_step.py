"""What a step, in csrc/record/step.cpp, asks of Python: the unusual states and gradients."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from bagjit._gradients import _data_parallel, _holders
from bagjit._gradients._grad_tensor import RecordedGradient
from bagjit._gradients._terms import Record, record_of, shard_of
from bagjit._pytorch._handback import FP32_OR_LESS
from bagjit.optim import _state
from bagjit.optim._settings import Group


class Step:
    held = _holders.held
    recorded_class = RecordedGradient
    norm = staticmethod(functools.partial(torch.linalg.vector_norm, dtype=torch.float64))

    def __init__(
        self,
        states: dict[Tensor, dict[str, Tensor]],
        skipped: set[int],
        note_dense: Callable[[Tensor], None],
    ) -> None:
        """`note_dense` gets a table that was looked up and has a dense gradient, if any."""
        self.states, self.skipped, self.note_dense = states, skipped, note_dense
        self.agreed_tables = _data_parallel.agreed_tables()
        self.stepped: list[Tensor] = []  # the parameters that have changed, even if it then fails

    def state_for(self, parameter: Tensor, group: Group) -> dict[str, Tensor]:
        """It replaces the parameter's own only if the step is taken."""
        _state.check_trainable(parameter, group)
        state = self.states.get(parameter, {})
        used = _state.arrays_of(group["rule"], group, parameter.dtype)
        state = state | _state.lacking(group["rule"], parameter, state, used)
        if "low_half" not in used:
            state.pop("low_half", None)  # they would belong to weights that move on
        _state.check_sizes(parameter, state, used, group)
        return state

    def record_of(self, parameter: Tensor, gradient: Tensor) -> Record:
        """One with no `dense`, and no negative `scale`."""
        is_averaged = self.agreed_tables.get(id(parameter), _holders.is_averaged(parameter))
        if isinstance(gradient, RecordedGradient):
            record = gradient.record
            if record.dense is None or id(parameter) not in self.agreed_tables:
                return record if record.dense is None and record.scale >= 0 else record.unscaled()
            gradient = record.dense  # the wrapper has averaged it
        shape, shard = _state.as_rows(parameter.shape), shard_of(parameter)
        _state.require_values(gradient, "a gradient")
        if gradient.dtype not in FP32_OR_LESS:  # by the parameter's grad_dtype
            gradient = gradient.float()
        if gradient.shape != shape:
            gradient = gradient.to_dense().reshape(shape)
        if is_averaged and not gradient.is_sparse:  # no rank looked up its rows of zeros
            return Record(shape, [], shard, dense=gradient).unscaled()
        return record_of(gradient, shard)
