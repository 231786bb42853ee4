"""What the eight optimizers share: the step, and loading their state."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from bagjit import _holders
from bagjit._lookups import Part, encode
from bagjit._ops import ops
from bagjit._record import Record, Shard, record_of, shard_of
from bagjit._recorded import RecordedGradient
from bagjit.optim import _settings, _state
from bagjit.optim._settings import Group

__all__ = ["FusedOptimizer", "Shard"]


class _Update(NamedTuple):
    parameter: Tensor
    position: int  # among all the optimizer's parameters
    record: Record


class FusedOptimizer(Optimizer):
    _rule: ClassVar[str]

    def __init__(self, params: ParamsT, options: _settings.Options, **own: Any) -> None:
        for name in options.keys() - _settings.DEFAULT_OPTIONS.keys():
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {name!r}")
        # These two sit in each group, because tools that rebuild a state_dict drop other keys.
        identity = {"rule": self._rule, "state_version": _state.STATE_VERSION}
        super().__init__(params, {**own, **_settings.DEFAULT_OPTIONS, **options, **identity})

    def add_param_group(self, param_group: Group) -> None:
        _settings.check(self.defaults | param_group)
        super().add_param_group(param_group)
        _holders.hold(self, param_group["params"])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the rows that were looked up, and every row of an ordinary dense gradient."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    @torch._disable_dynamo
    @torch.no_grad()
    def _step(self) -> None:
        updates = self._collect_updates()
        norm = 0.0
        if any(group["max_grad_norm"] is not None for group in self.param_groups):
            norm = math.hypot(*(u.record.norm(2).item() for own in updates for u in own))

        # One call takes all of a group's parameters that share a scale: nearly always, all of them.
        calls = defaultdict[tuple[int, float, float | None], list[tuple[_Update, list[Part]]]](list)
        for index, (group, own) in enumerate(zip(self.param_groups, updates, strict=True)):
            limit = group["max_grad_norm"]
            shrink = 1.0 if limit is None else min(limit / (norm + 1e-6), 1.0)
            for update in own:
                parts, scale = update.record.terms()
                if not math.isfinite(scale * shrink * norm):
                    raise RuntimeError("the gradients' norm is not finite, so it cannot be clipped")
                # The kernel clamps before it scales.
                clamps = (
                    group["clip"] is not None and scale != 0 and not update.record.shard.clamped
                )
                clip = group["clip"] / abs(scale) if clamps else None
                calls[index, scale * shrink, clip].append((update, parts))
        for (index, scale, clip), call in calls.items():
            arguments = _settings.operator_arguments(self.param_groups[index], scale, clip)
            self._train([update for update, _ in call], [parts for _, parts in call], arguments)

    def _collect_updates(self) -> list[list[_Update]]:
        updates: list[list[_Update]] = []
        first = 0
        for group in self.param_groups:
            _settings.check(group)
            updates.append(
                [
                    _Update(parameter, position, _record_for(parameter, parameter.grad))
                    for position, parameter in enumerate(group["params"], first)
                    if parameter.grad is not None
                ]
            )
            first += len(group["params"])
        return updates

    def _train(
        self, updates: list[_Update], parts: list[list[Part]], arguments: tuple[Any, ...]
    ) -> None:
        parameters = [update.parameter for update in updates]
        tables = [u.parameter.detach().reshape(u.record.shape) for u in updates]
        states = [self._state_of(parameter) for parameter in parameters]
        shards = [shard_of(parameter) for parameter in parameters]
        ops.train_step.default(
            tables,
            *([state.get(name) for state in states] for name in (*_state.MOMENTS, "step")),
            [
                update.position if shard.table_id is None else shard.table_id
                for update, shard in zip(updates, shards, strict=True)
            ],
            [shard.first_row for shard in shards],
            *encode(parts),
            *arguments,
        )
        for parameter, table in zip(parameters, tables, strict=True):
            if table.data_ptr() != parameter.data_ptr():  # its strides made `reshape` copy
                parameter.copy_(table.view_as(parameter))
        torch.autograd.graph.increment_version(parameters)

    def _state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        state: dict[str, Tensor] = self.state[parameter]
        if not state:
            state.update(_state.new_state(self._rule, parameter))
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies the state in. It stays fp32, whatever the parameters' type."""
        with self.register_load_state_dict_pre_hook(lambda _, saved: self._check_saved(saved)):
            super().load_state_dict(state_dict)

    def _check_saved(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        states = {key: _state.Saved(state) for key, state in state_dict["state"].items() if state}
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=False):
            if saved.get("rule") != self._rule:
                source = repr(saved["rule"]) if "rule" in saved else "an optimizer that is not ours"
                raise ValueError(f"the state was saved by {source}: must be from {self._rule!r}")
            if saved["state_version"] > _state.STATE_VERSION:
                raise ValueError(
                    f"state_version = {saved['state_version']}: this bagjit reads up to "
                    f"{_state.STATE_VERSION}, so upgrade it"
                )
            for key, parameter in zip(saved["params"], group["params"], strict=False):
                if key in states:
                    states[key].check(self._rule, parameter)
        return state_dict | {"state": states}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Ends `load_state_dict`, unpickling and `deepcopy`."""
        super().__setstate__(state)
        for parameter, saved in self.state.items():
            if isinstance(saved, _state.Saved):
                self.state[parameter] = saved.restore(self._rule, parameter)
        for group in self.param_groups:
            _holders.hold(self, group["params"])


def _record_for(parameter: Tensor, gradient: Tensor) -> Record:
    _state.check_trainable(parameter)
    if isinstance(gradient, RecordedGradient):
        return gradient.record
    shape, shard = _state.as_rows(parameter.shape), shard_of(parameter)
    if gradient.shape != shape:
        gradient = gradient.to_dense().reshape(shape)
    if _holders.is_averaged(parameter) and not gradient.is_sparse:
        return Record(shape, shard, dense=gradient)  # its rows of zeros were looked up by no rank
    return record_of(gradient, shard)
