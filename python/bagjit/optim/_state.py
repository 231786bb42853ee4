"""How a parameter divides into rows, and the optimizer state that goes with them."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bagjit._extension._ops import ops
from bagjit._operations._lookups import MAX_WIDTH
from bagjit._pytorch._handback import FP32_OR_LESS
from bagjit.optim._settings import Group, kernel_rule

MOMENTS = "first_moment", "second_moment"
_TYPES = {"step": torch.int64, "low_half": torch.int16} | dict.fromkeys(MOMENTS, torch.float32)


def check_trainable(parameter: Tensor, group: Group) -> None:
    if not parameter.is_cpu or parameter.dtype not in FP32_OR_LESS:
        raise RuntimeError(
            f"a parameter of shape {list(parameter.shape)} is {parameter.dtype} on "
            f"{parameter.device}: bagjit.optim trains float32, bfloat16 and float16 on the CPU"
        )
    if parameter.dtype == torch.float16 and group["rounding"] == "split":
        raise ValueError(
            f"rounding = 'split': must be another for the float16 parameter of shape "
            f"{list(parameter.shape)}, since only bfloat16 is half of a float32"
        )


def as_rows(shape: torch.Size) -> tuple[int, int]:
    """The first dimension counts the rows, and a vector is one. Too wide a row is cut evenly."""
    rows, width = (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, shape.numel())
    if width <= MAX_WIDTH:
        return rows, width
    piece = _widest_piece(width)
    return rows * (width // piece), piece


@functools.cache
def _widest_piece(width: int) -> int:
    return next(piece for piece in range(MAX_WIDTH, 0, -1) if width % piece == 0)


@functools.cache
def _moments(rule: str) -> dict[str, bool]:
    """Each that the library's rule has, and whether it is one number for a row."""
    sizes = ops.state_layout(rule, 1, 2)[1:]
    return {name: size == 1 for name, size in zip(MOMENTS, sizes, strict=True) if size}


def arrays_of(rule: str, group: Group, dtype: torch.dtype) -> dict[str, bool]:
    """What a step needs beside its count: each name, and whether it is one number for a row."""
    moments = _moments(kernel_rule(rule, group))
    is_split = dtype == torch.bfloat16 and group.get("rounding") == "split"
    return moments | {"low_half": False} if is_split else moments


def row_bytes(rule: str, group: Group, dtype: torch.dtype, width: int) -> int:
    arrays = arrays_of(rule, group, dtype).items()
    return sum(_TYPES[name].itemsize * (1 if rowwise else width) for name, rowwise in arrays)


def _shapes(rule: str, parameter: Tensor) -> dict[str, tuple[int, ...]]:
    """Of all that the state may hold, under any settings."""
    arrays = arrays_of(rule, {"momentum": 1, "rounding": "split"}, torch.bfloat16)
    by_row, whole = as_rows(parameter.shape)[:1], tuple(parameter.shape)
    return {"step": ()} | {name: by_row if rowwise else whole for name, rowwise in arrays.items()}


def zeros(rule: str, parameter: Tensor, names: Iterable[str]) -> dict[str, Tensor]:
    shapes, state = _shapes(rule, parameter), {}
    for name in names:
        tensor = torch.empty(shapes[name], dtype=_TYPES[name], device="cpu")
        ops.advise_huge_pages(tensor)
        state[name] = tensor.zero_()
    return state


def for_step(
    states: dict[Tensor, Any], group: Group, parameter: Tensor
) -> tuple[dict[str, Tensor], dict[str, bool]]:
    """The parameter's state, with zeros for what it lacks, and the arrays that the step uses."""
    rule, state = group["rule"], states.get(parameter) or {}
    used = arrays_of(rule, group, parameter.dtype)
    if lacking := [name for name in ("step", *used) if name not in state]:
        state |= zeros(rule, parameter, lacking)
        states[parameter] = state
    if "low_half" not in used:
        state.pop("low_half", None)  # they would belong to weights that have moved on
    return state, used


@dataclass
class Loaded:
    """Hides a parameter's new state from PyTorch, which would cast it to the parameter's type."""

    state: dict[str, Tensor]


def check_saved(rule: str, parameter: Tensor, saved: dict[str, Any]) -> None:
    """It may lack what a setting adds, since that setting may be newer than the last step."""
    always = {"step", *arrays_of(rule, {}, parameter.dtype)}
    shapes = _shapes(rule, parameter).items()
    expected = {name: shape for name, shape in shapes if name in always or name in saved}
    found = {name: tuple(torch.as_tensor(value).shape) for name, value in saved.items()}
    if found != expected:
        raise ValueError(
            f"the saved state of a parameter of shape {list(parameter.shape)} holds {found}: "
            f"must hold {expected}"
        )
    if not 0 <= saved["step"] < 2**62:
        raise ValueError(f"the saved step = {float(saved['step']):g}: must be a count of steps")
    if "low_half" in saved and (dtype := torch.as_tensor(saved["low_half"]).dtype) != torch.int16:
        raise ValueError(f"the saved low_half is {dtype}: must be torch.int16, since it holds bits")


def copy_of_saved(rule: str, parameter: Tensor, saved: dict[str, Any]) -> Loaded:
    state = zeros(rule, parameter, saved)
    for name, tensor in state.items():
        source = torch.as_tensor(saved[name]).detach()
        tensor.add_(source) if source.is_sparse else tensor.copy_(source)
    return Loaded(state)
