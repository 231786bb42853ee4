"""The settings of a parameter group."""

import math
from typing import Any, Literal, TypedDict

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


def check(group: Group) -> None:
    """Runs before every step too, so that a bad group is found before a good one is updated."""

    def require(name: str, holds: bool, rule: str) -> None:
        if not holds:
            raise ValueError(f"{name} = {group[name]!r}: must be {rule}")

    for name in ("lr", "eps", "eta", "momentum", "weight_decay"):
        require(name, 0 <= group.get(name, 0) < math.inf, "finite and not negative")
    for name in ("clip", "max_grad_norm", "max_row_norm"):
        require(
            name, group[name] is None or 0 < group[name] < math.inf, "None, or finite and above 0"
        )
    betas = group.get("betas", (0, 0))
    require("betas", len(betas) == 2 and all(0 <= b < 1 for b in betas), "two numbers in [0, 1)")
    require("decay", group["decay"] in ("l2", "decoupled"), "'l2' or 'decoupled'")
    require("rounding", group["rounding"] in ("stochastic", "nearest"), "'stochastic' or 'nearest'")
    require("seed", isinstance(group["seed"], int) and 0 <= group["seed"] < 2**64, "in [0, 2**64)")


def operator_arguments(group: Group, grad_scale: float, clip: float | None) -> tuple[Any, ...]:
    """The arguments of `bagjit::train_step` from `rule` on. A rule ignores those it lacks."""
    return (
        group["rule"],
        float(group["lr"]),
        group.get("eps", 1e-8),
        *map(float, group.get("betas", (0.9, 0.999))),
        group.get("eta", 1e-3),
        group.get("momentum", 0.9),
        group["weight_decay"],
        group["decay"] == "decoupled",
        clip,
        grad_scale,
        group["max_row_norm"],
        group["rounding"] == "stochastic",
        (group["seed"] + 2**63) % 2**64 - 2**63,  # the same bits, as the operator's signed integer
    )
