"""The settings of a parameter group."""

import math
import warnings
from typing import Any, Literal, TypedDict

Group = dict[str, Any]

# Of a saved group and its parameters' state. Version 1 lacked `maximize`, split tables and the
# settings in `_SINCE_VERSION_2`. Version 2 lacked FTRL's form with a negative `second_moment`.
STATE_VERSION = 3


class KeywordOptions(TypedDict, total=False):
    decay: Literal["l2", "decoupled"]
    clip: float | None
    max_grad_norm: float | None
    max_row_norm: float | None
    rounding: Literal["stochastic", "nearest", "split"]
    seed: int
    maximize: bool
    # PyTorch's ways of computing a step, which no group keeps.
    foreach: bool | None
    fused: bool | None
    capturable: bool
    differentiable: bool


class Options(KeywordOptions, total=False):
    weight_decay: float


DEFAULT_OPTIONS = Options(
    weight_decay=0.0,
    decay="l2",
    clip=None,
    max_grad_norm=None,
    max_row_norm=None,
    rounding="stochastic",
    seed=0,
    maximize=False,
)


_ADAGRADS = {"lr_decay": 0.0, "initial_accumulator_value": 0.0}
_SINCE_VERSION_2: dict[str, Group] = {
    "sgd": {"momentum": 0.0, "dampening": 0.0, "nesterov": False},
    "adagrad": _ADAGRADS,
    "rowwise_adagrad": _ADAGRADS,
}

# What only some rules read. In the group of another rule, such a key is foreign or the user's own.
_OWN = {
    **{rule: tuple(settings) for rule, settings in _SINCE_VERSION_2.items()},
    "lars": ("momentum",),
    "ftrl": ("beta", "l1", "l2", "initial_accumulator_value"),
}

# Settings of PyTorch's optimizers that some rules here lack. Each does nothing when false or 0.
_FOREIGN = frozenset(
    (
        "amsgrad",
        "centered",
        "dampening",
        "decoupled_weight_decay",
        "differentiable",
        "initial_accumulator_value",
        "lr_decay",
        "momentum",
        "momentum_decay",
        "nesterov",
    )
)


def from_options(options: Options) -> Group:
    """The step is the same whatever `foreach` and `fused` say."""
    settings: Group = {**DEFAULT_OPTIONS, **options}
    for name in ("capturable", "differentiable"):
        if settings.get(name):
            raise ValueError(f"{name} = {settings[name]!r}: must be False in bagjit.optim")
    return {name: settings[name] for name in DEFAULT_OPTIONS}


def check(group: Group, rule: str) -> None:
    """Runs before every step too, so that a bad group is found before a good one is updated."""

    def refuse(name: str, allowed: str) -> ValueError:
        return ValueError(f"{name} = {group[name]!r}: must be {allowed}")

    own = _OWN.get(rule, ())
    for name in ("lr", "eps", "eta", "weight_decay", *own):
        if not 0 <= group.get(name, 0) < math.inf:
            raise refuse(name, "finite and not negative")
    for name in ("clip", "max_grad_norm", "max_row_norm"):
        if group[name] is not None and not 0 < group[name] < math.inf:
            raise refuse(name, "None, or finite and above 0")
    betas = group.get("betas", (0, 0))
    if not (len(betas) == 2 and 0 <= betas[0] < 1 and 0 <= betas[1] < 1):
        raise refuse("betas", "two numbers in [0, 1)")
    if group["decay"] not in ("l2", "decoupled"):
        raise refuse("decay", "'l2' or 'decoupled'")
    if group["rounding"] not in ("stochastic", "nearest", "split"):
        raise refuse("rounding", "'stochastic', 'nearest' or 'split'")
    if not (isinstance(group["seed"], int) and 0 <= group["seed"] < 2**64):
        raise refuse("seed", "in [0, 2**64)")
    if group["rule"] != rule:
        raise refuse("rule", f"{rule!r}, the optimizer's own")
    if rule == "sgd" and group["nesterov"] and group["dampening"]:
        raise refuse("dampening", "0 with nesterov")
    if rule == "ftrl" and group["weight_decay"] and group["decay"] == "decoupled":
        raise refuse("decay", "'l2', since ftrl has its own l2")
    for name in sorted(_FOREIGN.intersection(group).difference(own)):
        if group[name] and _would_matter(name, group):
            hint = "; use decay='decoupled'" if name == "decoupled_weight_decay" else ""
            raise refuse(name, f"left out, since bagjit's {rule} has no such setting{hint}")


def _would_matter(name: str, group: Group) -> bool:
    if name == "dampening":
        return bool(group.get("momentum"))
    if name == "decoupled_weight_decay":
        return bool(group["weight_decay"] != 0 and group["decay"] != "decoupled")
    return True


def names_in(defaults: Group) -> set[str]:
    """The keys that each group of an optimizer must have."""
    own = defaults.keys() & {"lr", "eps", "betas", "eta", *_OWN.get(defaults["rule"], ())}
    return {"state_version", *own, *DEFAULT_OPTIONS}


def upgraded(group: Group) -> Group:
    """A group of an earlier version as one of this version, which takes the same steps."""
    version = group.get("state_version")
    if version not in range(1, STATE_VERSION):
        return group
    added = {"maximize": False, **_SINCE_VERSION_2.get(group["rule"], {})} if version == 1 else {}
    if ignored := [f"{name} = {group[name]!r}" for name in added if group.get(name)]:
        warnings.warn(
            f"a saved parameter group has {', '.join(ignored)}, which the bagjit that saved it "
            "ignored. The run goes on as it was: to turn a setting on, set it after loading.",
            stacklevel=1,
        )
    return group | added | {"state_version": STATE_VERSION}


def kernel_rule(rule: str, group: Group) -> str:
    """The library's name for what an optimizer does to this group."""
    if rule == "sgd" and group.get("momentum"):
        return "momentum_sgd"
    return "adam" if rule == "sparse_adam" else rule


def for_library(group: Group) -> Group:
    """The settings that its rule reads, by the names that csrc/record/step.cpp knows."""
    rule = kernel_rule(group["rule"], group)
    own = () if rule == "sgd" else _OWN.get(group["rule"], ())
    settings = {name: group.get(name) for name in ("lr", "eps", "eta", *DEFAULT_OPTIONS, *own)}
    settings["beta1"], settings["beta2"] = group.get("betas", (None, None))
    return settings | {"rule": rule, "eps_before_correction": group["rule"] == "sparse_adam"}
