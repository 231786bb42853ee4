"""What the optimizers share: the step, and moving their state in and out."""

import functools
import itertools
import operator
import warnings
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from bagjit import _C
from bagjit._extension._native import is_watched
from bagjit._gradients import _holders
from bagjit._gradients._deposit import clear_gradients
from bagjit._ids._optimizers import fitted_state
from bagjit._pytorch._torch_private import has_step_hooks, never_compiled, version_of
from bagjit.optim import _initial_sum, _settings, _sparse_adam, _state, _torch_state, _unconverted
from bagjit.optim._settings import Group
from bagjit.optim._step import Step


class FusedOptimizer(Optimizer):
    """The base of bagjit's optimizers, for fp32, bf16 and fp16 parameters on the CPU.

    Keyword Args:
        weight_decay (float): The default is 0. It acts only on the rows that are updated.
        decay (str): "l2", the default, or "decoupled", which FTRL refuses. LAMB and LARS have their
            own form.
        maximize (bool): Whether to step up the gradient.
        clip (float): Clamps each element of a bag's gradient, before any sum.
        max_grad_norm (float): Clips by the 2-norm of all groups' gradients. A norm that is not
            finite is an error.
        max_row_norm (float): Caps the 2-norm of each updated row.
        rounding (str): For 16-bit parameters: "stochastic", the default, "nearest" or "split".
        seed (int): That of stochastic rounding. The default is 0.
        foreach (bool): Accepted, and the step is the same whatever it says.
        fused (bool): As `foreach`.
    """

    _rule: ClassVar[str]
    _torch_class: ClassVar[str | None] = None  # the one in torch.optim with the same steps
    _has_warned_of_dense = False
    # The large matrices that have had no gradient yet. None once one was warned of.
    _unseen: tuple[Tensor, ...] | None = ()
    # What a failed step has updated: each parameter, its gradient and that gradient's version.
    _stepped: tuple[tuple[Tensor, "weakref.ref[Tensor]", int], ...] = ()
    _checked: tuple[list[object], tuple[Group, ...]] = [], ()

    def __init__(self, params: ParamsT, options: _settings.Options, **own: Any) -> None:
        for name in options.keys() - _settings.Options.__annotations__.keys():
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {name!r}")
        settings = _settings.from_options(options)
        # These two sit in each group, because tools that rebuild a state_dict drop other keys.
        identity = {"rule": self._rule, "state_version": _settings.STATE_VERSION}
        super().__init__(params, {**own, **settings, **identity})

    def add_param_group(self, param_group: Group) -> None:
        _settings.check(self.defaults | param_group, self._rule)
        super().add_param_group(param_group)
        _state.complete(self.state, param_group)
        self._hold(param_group)

    def _hold(self, group: Group) -> None:
        _holders.hold(self, group["params"])
        _sparse_adam.register()
        if self._unseen is not None:
            self._unseen += tuple(_unconverted.large_matrices(group["params"]))

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """PyTorch's wrapper costs as much as a small step, so it runs only if it has work."""
        wrapped = Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            if args or kwargs or is_watched() or has_step_hooks(self, _sparse_adam.before_step):
                return wrapped(self, *args, **kwargs)
            return func(self)

        return step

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
        groups = tuple(self.param_groups)
        settings = self._for_library(groups)
        if self._unseen:
            seen = [p for p in self._unseen if p.grad is not None]
            self._unseen = tuple(p for p in self._unseen if p.grad is None)
            if _unconverted.warn_of_unconverted(seen):
                self._unseen = None
        step = Step(self.state, skipped, self._note_dense)
        try:
            try:
                _C.step(step, groups, settings)
            finally:
                torch.autograd.graph.increment_version(step.stepped)
        except BaseException:
            self._stepped += tuple(
                (parameter, weakref.ref(grad), version_of(grad))
                for parameter in step.stepped
                if (grad := parameter.grad) is not None
            )
            raise
        self._stepped = ()

    def _for_library(self, groups: tuple[Group, ...]) -> tuple[Group, ...]:
        """Checks the groups, unless they hold the same constants as at the last step."""
        seen = [each for g in groups for each in (*g, *g.values(), *g.get("betas", ()))]
        former, settings = self._checked
        if len(seen) != len(former) or not all(map(operator.is_, seen, former)):
            for group in groups:
                _settings.check(group, self._rule)
            settings = tuple(map(_settings.for_library, groups))
            may_change = any(map(hasattr, seen, itertools.repeat("shape")))
            self._checked = [] if may_change else seen, settings
        return settings

    def _note_dense(self, table: Tensor) -> None:
        if not self._has_warned_of_dense:
            self._has_warned_of_dense = True
            _warn_of_dense_gradient(table)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in PyTorch, whose way costs a small step a tenth of its time."""
        if not set_to_none or is_watched():
            return super().zero_grad(set_to_none)
        clear_gradients(tuple(self.param_groups))

    def state_dict(self) -> dict[str, Any]:
        """It has the state of each parameter that requires a gradient, before any step too."""
        self._complete_state()
        return super().state_dict()

    @never_compiled
    def _complete_state(self) -> None:
        _state.drop_abandoned(self.state, self.param_groups)
        for group in self.param_groups:
            _state.complete(self.state, group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies the state in, or changes nothing. It stays fp32, whatever the parameters' type.

        It also takes the state of the class of the same name in `torch.optim`. The settings that
        PyTorch lacks then stay as they are.
        """
        with self.register_load_state_dict_pre_hook(lambda _, saved: self._read_saved(saved)):
            super().load_state_dict(state_dict)
        self._stepped = ()

    def torch_state_dict(self) -> dict[str, Any]:
        """A copy of the state and the settings, for the class of the same name in `torch.optim`.

        Raises ValueError if there is no such class, or if it lacks a setting that is in use.
        """
        match = _torch_state.match_of(type(self).__name__, self._torch_class)
        for group in self.param_groups:
            _settings.check(group, self._rule)
        return _torch_state.to_torch(match, self.state_dict(), self.param_groups)

    def _read_saved(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Does all that can fail, before PyTorch replaces anything."""
        groups = state_dict["param_groups"]
        is_pytorchs = not any("rule" in group for group in groups)
        if is_pytorchs:
            match = _torch_state.match_of(type(self).__name__, self._torch_class)
            state_dict = _torch_state.from_torch(match, state_dict, self.param_groups)
        groups = [self._checked_group(saved) for saved in state_dict["param_groups"]]
        if [len(g["params"]) for g in groups] != [len(g["params"]) for g in self.param_groups]:
            return state_dict  # PyTorch refuses it
        parameters: dict[object, Tensor] = {}
        states = {key: state for key, state in state_dict["state"].items() if state}
        for saved, group in zip(groups, self.param_groups, strict=True):
            for key, p in zip(saved["params"], group["params"], strict=True):
                parameters[key] = p
                _state.check_filled(p, states.get(key, {}), saved, self.state.get(p, {}), group)
        for key, state in states.items():
            if key not in parameters:
                raise ValueError(f"the saved state has an entry {key!r}: must be a parameter's")
            states[key] = fitted_state(parameters[key], state)
            _state.check_saved(self._rule, parameters[key], states[key])
        copies = {
            key: _state.copy_of_saved(self._rule, p, states[key], self.state.get(p, {}))
            for key, p in parameters.items()
            if key in states
        }
        for group in groups if is_pytorchs else ():
            if group.get("initial_accumulator_value"):
                loaded = [copies[key].state for key in group["params"] if key in copies]
                others: dict[object, tuple[Tensor, _initial_sum.State]] = {
                    key: (parameters[key], {}) for key in group["params"] if key not in copies
                }
                group["initial_accumulator_value"], started = _initial_sum.take_over(
                    group, loaded, others
                )
                copies |= {key: _state.Loaded(state) for key, state in started.items()}
        return state_dict | {"state": copies, "param_groups": groups}

    def _checked_group(self, saved: Group) -> Group:
        if saved.get("rule") != self._rule:
            source = repr(saved["rule"]) if "rule" in saved else "an optimizer that is not ours"
            raise ValueError(f"the state was saved by {source}: must be from {self._rule!r}")
        saved = _settings.upgraded(saved)
        if saved.get("state_version", 0) > _settings.STATE_VERSION:
            raise ValueError(
                f"state_version = {saved['state_version']}: this bagjit reads up to "
                f"{_settings.STATE_VERSION}, so upgrade it"
            )
        if lacking := _settings.names_in(self.defaults) - saved.keys():
            raise ValueError(f"a saved parameter group lacks {', '.join(sorted(lacking))}")
        _settings.check(saved, self._rule)
        return saved

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Ends `load_state_dict`, unpickling and `deepcopy`."""
        super().__setstate__(state)
        for parameter, loaded in self.state.items():
            if isinstance(loaded, _state.Loaded):
                self.state[parameter] = loaded.state
        for settings in self.defaults, *self.param_groups:
            settings.update(_settings.upgraded(settings))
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
