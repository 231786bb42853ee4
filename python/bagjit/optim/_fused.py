"""What the eight optimizers share: the step, and loading their state."""

import warnings
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from bagjit._gradients import _holders
from bagjit._pytorch._torch_private import never_compiled, version_of
from bagjit.optim import _settings, _sparse_adam, _state
from bagjit.optim._settings import Group
from bagjit.optim._step import Step


class FusedOptimizer(Optimizer):
    _rule: ClassVar[str]
    _has_warned = False
    # What a failed step has updated: each parameter, its gradient and that gradient's version.
    _stepped: tuple[tuple[Tensor, "weakref.ref[Tensor]", int], ...] = ()

    def __init__(self, params: ParamsT, options: _settings.Options, **own: Any) -> None:
        for name in options.keys() - _settings.DEFAULT_OPTIONS.keys():
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {name!r}")
        # These two sit in each group, because tools that rebuild a state_dict drop other keys.
        identity = {"rule": self._rule, "state_version": _state.STATE_VERSION}
        super().__init__(params, {**own, **_settings.DEFAULT_OPTIONS, **options, **identity})

    def add_param_group(self, param_group: Group) -> None:
        _settings.check(self.defaults | param_group, self._rule)
        super().add_param_group(param_group)
        self._hold(param_group)

    def _hold(self, group: Group) -> None:
        _holders.hold(self, group["params"])
        _sparse_adam.register()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the rows that were looked up, and every row of an ordinary dense gradient."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    @never_compiled
    def _step(self) -> None:
        skipped = {
            id(parameter)
            for parameter, reference, version in self._stepped
            if (grad := parameter.grad) is not None
            and grad is reference()
            and version_of(grad) == version
        }
        with torch.no_grad():
            step = Step(self._rule, self.param_groups, skipped)
            if step.dense_table is not None and not self._has_warned:
                self._has_warned = True
                _warn_of_dense_gradient(step.dense_table)
            try:
                step.take(self.state)
            except BaseException:
                self._stepped += tuple(
                    (parameter, weakref.ref(grad), version_of(grad))
                    for parameter in step.stepped
                    if (grad := parameter.grad) is not None
                )
                raise
        self._stepped = ()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies the state in, or changes nothing. It stays fp32, whatever the parameters' type."""
        with self.register_load_state_dict_pre_hook(lambda _, saved: self._read_saved(saved)):
            super().load_state_dict(state_dict)
        self._stepped = ()

    def _read_saved(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Does all that can fail, before PyTorch replaces anything."""
        groups = state_dict["param_groups"]
        parameters: dict[object, Tensor] = {}
        for saved, group in zip(groups, self.param_groups, strict=False):
            self._check_saved_group(saved)
            parameters.update(zip(saved["params"], group["params"], strict=False))
        if [len(g["params"]) for g in groups] != [len(g["params"]) for g in self.param_groups]:
            return state_dict  # PyTorch refuses it
        states = {key: state for key, state in state_dict["state"].items() if state}
        for key, state in states.items():
            if key not in parameters:
                raise ValueError(f"the saved state has an entry {key!r}: must be a parameter's")
            _state.check_saved(self._rule, parameters[key], state)
        copies = {k: _state.copy_of_saved(self._rule, parameters[k], s) for k, s in states.items()}
        return state_dict | {"state": copies}

    def _check_saved_group(self, saved: Group) -> None:
        if saved.get("rule") != self._rule:
            source = repr(saved["rule"]) if "rule" in saved else "an optimizer that is not ours"
            raise ValueError(f"the state was saved by {source}: must be from {self._rule!r}")
        own = self.defaults.keys() & {"lr", "eps", "betas", "eta", "momentum"}
        if lacking := {"state_version", *own, *_settings.DEFAULT_OPTIONS} - saved.keys():
            raise ValueError(f"a saved parameter group lacks {', '.join(sorted(lacking))}")
        if saved["state_version"] > _state.STATE_VERSION:
            raise ValueError(
                f"state_version = {saved['state_version']}: this bagjit reads up to "
                f"{_state.STATE_VERSION}, so upgrade it"
            )
        _settings.check(saved, self._rule)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Ends `load_state_dict`, unpickling and `deepcopy`."""
        super().__setstate__(state)
        for parameter, loaded in self.state.items():
            if isinstance(loaded, _state.Loaded):
                self.state[parameter] = loaded.state
        for group in self.param_groups:
            self._hold(group)


def _warn_of_dense_gradient(table: Tensor) -> None:
    warnings.warn(
        f"a table of shape {list(table.shape)} has a dense gradient, so each step updates all of "
        "its rows. The cause is a use of the whole table: a penalty in the loss, a tied layer, or "
        "a hook that replaces its gradient. In place of an L2 penalty, the optimizer's "
        "weight_decay acts on the rows that were looked up, and is much faster.",
        stacklevel=1,
    )
