"""One optimizer over several, for the trainers that take only one."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import LBFGS, Optimizer

from bagjit.optim._fused import FusedOptimizer

Group = dict[str, Any]
Saved = dict[str, Any]


def split_parameters(model: Module) -> tuple[list[Parameter], list[Parameter]]:
    """Returns the weights of a model's tables, and then its other parameters.

    Args:
        model: Its tables may be converted or not, dynamic, sharded, or in collections. A weight
            that a table shares with another layer counts as a table's.
    """
    tables = {
        id(weight)
        for module in model.modules()
        if hasattr(module, "embedding_dim") and hasattr(module, "num_embeddings")
        for name, weight in module.named_parameters(recurse=False)
        if name == "weight"
    }
    parameters = list(model.parameters())
    return (
        [each for each in parameters if id(each) in tables],
        [each for each in parameters if id(each) not in tables],
    )


class Combined(Optimizer):
    """Steps several optimizers as one, with the bits that they would give apart.

    Its `param_groups` and `state` are theirs, in their order, so a scheduler drives them all.

    Args:
        *optimizers: Ours or PyTorch's. No two may hold the same parameter.
    """

    optimizers: tuple[Optimizer, ...]
    _steps_others = True  # so that our step hooks count each step once
    _is_fresh: bool  # it has neither stepped nor loaded

    def __init__(self, *optimizers: Optimizer) -> None:
        optimizers = tuple(parts_of(optimizers))
        _require_separate(optimizers)
        first, *others = (each.defaults for each in optimizers)
        # Schedulers look here for the settings that they may write to every group.
        defaults = {name: first[name] for name in first if all(name in each for each in others)}
        # Optimizer.__init__ would make groups of its own.
        self.__setstate__({"optimizers": optimizers, "defaults": defaults, "_is_fresh": True})

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("optimizers", "defaults", "_is_fresh")}

    @property
    def param_groups(self) -> list[Group]:  # type: ignore[override]
        return [group for each in self.optimizers for group in each.param_groups]

    @property
    def state(self) -> "_States":  # type: ignore[override]
        return _States(self)

    def add_param_group(self, param_group: Group) -> None:
        raise NotImplementedError(
            "Combined cannot tell which rule a new group needs: add it to one of its .optimizers"
        )

    def zero_grad(self, set_to_none: bool = True) -> None:
        for each in self.optimizers:
            each.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Calls `closure` once, and then steps each optimizer."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # Ours go first, since they are the ones that may refuse a step.
        stepped = sorted(self.optimizers, key=lambda each: not isinstance(each, FusedOptimizer))
        if self._is_fresh and self._is_asked_for_first_state():
            stepped = [each for each in stepped if not each.state]
        for each in stepped:
            each.step()
        self._is_fresh = False
        return loss

    def _is_asked_for_first_state(self) -> bool:
        """torch.distributed.checkpoint gets a state to fill by a step of zeros at a rate of 0."""
        groups = self.param_groups
        gradients = (p.grad for group in groups for p in group["params"] if p.requires_grad)
        return not any(group.get("lr") for group in groups) and all(
            type(grad) is Tensor and not grad.is_sparse and not grad.any() for grad in gradients
        )

    def state_dict(self) -> Saved:
        """In PyTorch's usual form, with the parameters numbered through all the optimizers."""
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        joined: Saved = {"state": {}, "param_groups": []}
        numbers = itertools.count()
        for each in self.optimizers:
            saved = each.state_dict()
            if extra := saved.keys() - joined.keys():
                raise ValueError(f"Combined cannot save {type(each).__name__}'s {sorted(extra)}")
            part = _renumbered(saved["param_groups"], saved["state"], numbers)
            joined["state"] |= part["state"]
            joined["param_groups"] += part["param_groups"]
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            joined = post_hook(self, joined) or joined
        return joined

    def load_state_dict(self, state_dict: Saved) -> None:
        """Gives each optimizer its part, or changes none."""
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = pre_hook(self, dict(state_dict)) or state_dict
        saved, own = state_dict["param_groups"], self.param_groups
        sizes = [[len(group["params"]) for group in groups] for groups in (saved, own)]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"the saved groups have {sizes[0]} parameters, and these have {sizes[1]}: "
                "combine the same optimizers, in the same order"
            )
        remaining = iter(saved)
        with restored_on_error(self.optimizers):
            for each in self.optimizers:
                groups = list(itertools.islice(remaining, len(each.param_groups)))
                each.load_state_dict(_renumbered(groups, state_dict["state"], itertools.count()))
        self._is_fresh = False
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __repr__(self) -> str:
        return f"Combined({', '.join(map(repr, self.optimizers))})"


class _States(MutableMapping[Tensor, Any]):
    """Each parameter's state, in the optimizer that holds it."""

    def __init__(self, combined: Combined) -> None:
        self._optimizers, self._is_fresh = combined.optimizers, combined._is_fresh

    def _holding(self, parameter: Tensor) -> dict[Tensor, Any]:
        for each in self._optimizers:
            if parameter in each.state:
                return each.state
        for each in self._optimizers:
            if any(parameter is p for group in each.param_groups for p in group["params"]):
                return each.state
        raise KeyError("none of the combined optimizers holds this parameter")

    def __getitem__(self, parameter: Tensor) -> Any:
        return self._holding(parameter)[parameter]

    def __setitem__(self, parameter: Tensor, state: Any) -> None:
        self._holding(parameter)[parameter] = state

    def __delitem__(self, parameter: Tensor) -> None:
        del self._holding(parameter)[parameter]

    def __contains__(self, parameter: object) -> bool:
        return any(parameter in each.state for each in self._optimizers)

    def get(self, parameter: Tensor, default: Any = None) -> Any:
        return self[parameter] if parameter in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[Tensor]:
        return (parameter for each in self._optimizers for parameter in each.state)

    def __len__(self) -> int:
        return sum(len(each.state) for each in self._optimizers)

    def __bool__(self) -> bool:
        """Loaders ask this to learn whether the state exists. Ours does before PyTorch's."""
        return (all if self._is_fresh else any)(each.state for each in self._optimizers)


@contextlib.contextmanager
def restored_on_error(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """`load_state_dict` replaces these two, and leaves the old ones as they were."""
    before = [(optimizer.state, optimizer.param_groups) for optimizer in optimizers]
    try:
        yield
    except BaseException:
        for optimizer, (state, groups) in zip(optimizers, before, strict=True):
            optimizer.__setstate__({"state": state, "param_groups": groups})
        raise


def parts_of(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """With each Combined replaced by the optimizers in it."""
    return [
        part
        for each in optimizers
        for part in (each.optimizers if isinstance(each, Combined) else [each])
    ]


def _renumbered(groups: list[Group], states: Saved, numbers: Iterator[int]) -> Saved:
    new = {old: next(numbers) for group in groups for old in group["params"]}
    return {
        "state": {new[old]: states[old] for old in new if old in states},
        "param_groups": [
            group | {"params": [new[old] for old in group["params"]]} for group in groups
        ],
    }


def _require_separate(optimizers: tuple[Optimizer, ...]) -> None:
    if not optimizers:
        raise ValueError("Combined got no optimizer")
    holders: dict[int, int] = {}
    for position, each in enumerate(optimizers):
        if not isinstance(each, Optimizer):
            raise TypeError(f"argument {position} is a {type(each).__name__}: must be an Optimizer")
        if isinstance(each, LBFGS):
            raise ValueError("LBFGS computes the loss many times a step, so it cannot be combined")
        for parameter in (p for group in each.param_groups for p in group["params"]):
            if (first := holders.setdefault(id(parameter), position)) != position:
                raise ValueError(
                    f"optimizers {first} and {position} both hold a parameter of shape "
                    f"{list(parameter.shape)}: divide them with bagjit.optim.split_parameters"
                )
