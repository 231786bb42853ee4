"""The settings of a parameter group."""

import math
from typing import Any, Literal, NamedTuple, TypedDict

Group = dict[str, Any]


class Options(TypedDict, total=False):
    weight_decay: float
    decay: Literal["l2", "decoupled"]
    clip: float | None
    max_grad_norm: float | None
    max_row_norm: float | None
    rounding: Literal["stochastic", "nearest"]
    seed: int


DEFAULT_OPTIONS = Options(
    weight_decay=0.0,
    decay="l2",
    clip=None,
    max_grad_norm=None,
    max_row_norm=None,
    rounding="stochastic",
    seed=0,
)


# Settings of PyTorch's optimizers that no rule here has. Each does nothing when false or 0.
_FOREIGN = frozenset(
    (
        "amsgrad",
        "centered",
        "dampening",
        "decoupled_weight_decay",
        "differentiable",
        "initial_accumulator_value",
        "lr_decay",
        "maximize",
        "momentum",
        "momentum_decay",
        "nesterov",
    )
)


def check(group: Group, rule: str) -> None:
    """Runs before every step too, so that a bad group is found before a good one is updated."""

    def refuse(name: str, allowed: str) -> ValueError:
        return ValueError(f"{name} = {group[name]!r}: must be {allowed}")

    for name in ("lr", "eps", "eta", "momentum", "weight_decay"):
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
    if group["rounding"] not in ("stochastic", "nearest"):
        raise refuse("rounding", "'stochastic' or 'nearest'")
    if not (isinstance(group["seed"], int) and 0 <= group["seed"] < 2**64):
        raise refuse("seed", "in [0, 2**64)")
    if group["rule"] != rule:
        raise refuse("rule", f"{rule!r}, the optimizer's own")
    for name in sorted(_FOREIGN.intersection(group)):
        if group[name] and _would_matter(name, group):
            hint = "; use decay='decoupled'" if name == "decoupled_weight_decay" else ""
            raise refuse(name, f"left out, since bagjit's {rule} has no such setting{hint}")


def _would_matter(name: str, group: Group) -> bool:
    if name == "momentum":
        return bool(group["rule"] != "lars")
    if name == "dampening":
        return bool(group.get("momentum"))
    if name == "decoupled_weight_decay":
        return bool(group["weight_decay"] != 0 and group["decay"] != "decoupled")
    return True


class Settings(NamedTuple):
    """As `optimizer_of` in csrc/train.cpp reads them: ten reals, then three integers."""

    lr: float
    eps: float
    beta1: float
    beta2: float
    eta: float
    momentum: float
    weight_decay: float
    clip: float  # negative for none
    grad_scale: float
    max_row_norm: float  # negative for none
    decoupled: int
    stochastic: int
    seed: int


def encode(group: Group, grad_scale: float, clip: float | None) -> Settings:
    """A rule ignores the settings that it lacks."""
    beta1, beta2 = group.get("betas", (0.9, 0.999))
    return Settings(
        float(group["lr"]),
        float(group.get("eps", 1e-8)),
        float(beta1),
        float(beta2),
        float(group.get("eta", 1e-3)),
        float(group.get("momentum", 0.9)),
        float(group["weight_decay"]),
        -1.0 if clip is None else float(clip),
        float(grad_scale),
        float(group["max_row_norm"] or -1),
        int(group["decay"] == "decoupled"),
        int(group["rounding"] == "stochastic"),
        (group["seed"] + 2**63) % 2**64 - 2**63,  # the same bits, as the operator's signed integer
    )
