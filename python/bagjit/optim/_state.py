"""How a parameter divides into rows, and the optimizer state that goes with them."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bagjit._extension._ops import ops
from bagjit._operations._lookups import MAX_WIDTH
from bagjit._pytorch._handback import FP32_OR_LESS

STATE_VERSION: int = ops.state_layout("sgd", 0, 0)[0]
_MOMENTS = "first_moment", "second_moment"


def check_trainable(parameter: Tensor) -> None:
    if not parameter.is_cpu or parameter.dtype not in FP32_OR_LESS:
        raise RuntimeError(
            f"a parameter of shape {list(parameter.shape)} is {parameter.dtype} on "
            f"{parameter.device}: bagjit.optim trains float32, bfloat16 and float16 on the CPU"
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


def moment_shapes(rule: str, parameter: Tensor) -> dict[str, tuple[int, ...]]:
    by_size = {2: tuple(parameter.shape), 1: as_rows(parameter.shape)[:1]}
    sizes = ops.state_layout(rule, 1, 2)[1:]
    return {name: by_size[size] for name, size in zip(_MOMENTS, sizes, strict=True) if size}


def new_state(rule: str, parameter: Tensor) -> dict[str, Tensor]:
    state = {"step": torch.zeros((), dtype=torch.int64, device="cpu")}
    for name, shape in moment_shapes(rule, parameter).items():
        moment = torch.empty(shape, dtype=torch.float32, device="cpu")
        ops.advise_huge_pages(moment)
        state[name] = moment.zero_()
    return state


@dataclass
class Loaded:
    """Hides a parameter's new state from PyTorch, which would cast it to the parameter's type."""

    state: dict[str, Tensor]


def check_saved(rule: str, parameter: Tensor, saved: dict[str, Any]) -> None:
    expected = {"step": ()} | moment_shapes(rule, parameter)
    found = {name: tuple(torch.as_tensor(value).shape) for name, value in saved.items()}
    if found != expected:
        raise ValueError(
            f"the saved state of a parameter of shape {list(parameter.shape)} holds {found}: "
            f"must hold {expected}"
        )
    if not 0 <= saved["step"] < 2**62:
        raise ValueError(f"the saved step = {float(saved['step']):g}: must be a count of steps")


def copy_of_saved(rule: str, parameter: Tensor, saved: dict[str, Any]) -> Loaded:
    state = new_state(rule, parameter)
    for name, tensor in state.items():
        tensor.copy_(torch.as_tensor(saved[name]).detach())
    return Loaded(state)
