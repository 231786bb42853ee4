"""Translates a state_dict from and to that of the matching class in torch.optim."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bagjit.optim._settings import DEFAULT_OPTIONS, Group
from bagjit.optim._state import require_values


class Match(NamedTuple):
    name: str  # in both packages
    settings: frozenset[str]  # in each group of that class, and not all in any other's
    arrays: dict[str, str]  # PyTorch's names for ours


_ADAM_SETTINGS = frozenset(("betas", "eps", "weight_decay", "amsgrad"))
_ADAM_ARRAYS = {"first_moment": "exp_avg", "second_moment": "exp_avg_sq"}
_MATCHES = {
    match.name: match
    for match in (
        Match(
            "SGD",
            frozenset(("momentum", "dampening", "nesterov", "weight_decay")),
            {"first_moment": "momentum_buffer"},
        ),
        Match(
            "Adagrad",
            frozenset(("lr_decay", "initial_accumulator_value", "eps", "weight_decay")),
            {"second_moment": "sum"},
        ),
        Match("Adam", _ADAM_SETTINGS, _ADAM_ARRAYS),
        Match("AdamW", _ADAM_SETTINGS, _ADAM_ARRAYS),
        Match("SparseAdam", frozenset(("betas", "eps")), _ADAM_ARRAYS),
    )
}
_ONLY_OURS = {"rule", "state_version", *DEFAULT_OPTIONS} - {"weight_decay", "maximize"}


def match_of(ours: str, theirs: str | None) -> Match:
    if theirs is None:
        raise ValueError(
            f"no class in torch.optim matches {ours}, so no state moves between them. These have "
            f"a match: {', '.join(_MATCHES)}. For TorchRec's state, use load_torchrec_state"
        )
    return _MATCHES[theirs]


def _fits(match: Match, group: Group) -> bool:
    # SparseAdam's settings are among those of every other kind of Adam.
    is_other_adam = match.name == "SparseAdam" and "weight_decay" in group
    return match.settings <= group.keys() and not is_other_adam


def from_torch(match: Match, saved: dict[str, Any], own: Sequence[Group]) -> dict[str, Any]:
    """Shares the saved tensors, so Adagrad's sums still hold their initial value."""
    if len(saved["param_groups"]) != len(own):
        raise ValueError(
            f"the state has {len(saved['param_groups'])} parameter groups: must have {len(own)}"
        )
    pairs = zip(saved["param_groups"], own, strict=True)
    groups = [_group_from_torch(match, theirs, ours) for theirs, ours in pairs]
    names = {theirs: ours for ours, theirs in match.arrays.items()}
    states = {}
    for key, theirs in saved["state"].items():
        state = {names.get(n, n): value for n, value in theirs.items() if value is not None}
        # SGD counts no steps, and has taken one at least if it has a buffer.
        states[key] = {"step": 1} | state if state and match.name == "SGD" else state
    return saved | {"state": states, "param_groups": groups}


def _group_from_torch(match: Match, theirs: Group, ours: Group) -> Group:
    if not _fits(match, theirs):
        source = next((m.name for m in _MATCHES.values() if _fits(m, theirs)), None)
        raise ValueError(
            f"the state was saved by torch.optim.{source}: must be from torch.optim.{match.name}, "
            f"or be loaded by bagjit.optim.{source}"
            if source
            else "the state was saved by an optimizer that has no match in bagjit.optim: "
            f"must be from torch.optim.{match.name}"
        )
    group = {"weight_decay": 0.0, "maximize": False} | theirs | {n: ours[n] for n in _ONLY_OURS}
    decoupled = group.pop("decoupled_weight_decay", match.name == "AdamW")
    return group | {"decay": "decoupled" if decoupled else "l2"}


def to_torch(match: Match, saved: dict[str, Any], own: Sequence[Group]) -> dict[str, Any]:
    # PyTorch replaces its groups with the loaded ones, which must so have every key of its own.
    defaults = getattr(torch.optim, match.name)([torch.empty(0, device="cpu")]).defaults
    groups = [_group_to_torch(match, group, defaults) for group in saved["param_groups"]]
    states = {}
    for group, ours in zip(saved["param_groups"], own, strict=True):
        for key, parameter in zip(group["params"], ours["params"], strict=True):
            if state := _state_to_torch(match, saved["state"].get(key), group, parameter):
                states[key] = state
    return saved | {"state": states, "param_groups": groups}


def _group_to_torch(match: Match, ours: Group, defaults: Group) -> Group:
    def refuse(name: str, allowed: str) -> ValueError:
        return ValueError(
            f"{name} = {ours[name]!r}: must be {allowed}, since torch.optim.{match.name} has no "
            "such setting"
        )

    for name in ("clip", "max_grad_norm", "max_row_norm"):
        if ours[name] is not None:
            raise refuse(name, "None")
    group = defaults | {name: value for name, value in ours.items() if name not in _ONLY_OURS}
    if match.name == "SparseAdam" and group.pop("weight_decay"):
        raise refuse("weight_decay", "0")
    decay = "decoupled" if match.name == "AdamW" else "l2"
    if match.name == "Adam":
        group["decoupled_weight_decay"] = ours["decay"] == "decoupled"
    elif ours["weight_decay"] and ours["decay"] != decay:
        raise refuse("decay", repr(decay))
    return group


def _state_to_torch(
    match: Match, ours: dict[str, Tensor] | None, group: Group, parameter: Tensor
) -> dict[str, Any]:
    for name, tensor in (ours or {}).items():
        require_values(tensor, name)
    step = int(ours["step"]) if ours else 0
    count = step if match.name == "SparseAdam" else torch.tensor(float(step), device="cpu")
    if match.name == "Adagrad":  # its state exists before its first step
        sums = ours["second_moment"] if ours else torch.zeros(parameter.shape, device="cpu")
        return {"step": count, "sum": sums + group["initial_accumulator_value"]}
    if not ours or step == 0:
        return {}
    arrays = {theirs: ours[name].clone() for name, theirs in match.arrays.items() if name in ours}
    return arrays if match.name == "SGD" else {"step": count} | arrays
