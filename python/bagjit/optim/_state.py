"""How a parameter divides into rows, and the optimizer state that goes with them."""

import functools
import math
import mmap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bagjit import _C
from bagjit._extension._ops import ops
from bagjit._plan import MAX_WIDTH
from bagjit._pytorch._handback import FP32_OR_LESS
from bagjit._pytorch._torch_private import FakeTensor, version_of
from bagjit.optim._settings import Group, kernel_rule

MOMENTS = "first_moment", "second_moment"
_TYPES = {"step": torch.int64, "low_half": torch.int16} | dict.fromkeys(MOMENTS, torch.float32)
_PLAIN_TYPES = Tensor, torch.nn.Parameter
_FEWEST_BYTES_MAPPED = 1 << 20
_RESIZE_STATE = "give each of its arrays the same rows, with zeros for new ones"


def require_values(tensor: Tensor, name: str) -> None:
    """Comes before PyTorch's operators, which may crash on a storage that has shrunk."""
    if tensor.layout != torch.strided or type(tensor) not in _PLAIN_TYPES or not tensor.numel():
        return
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = int(tensor.storage_offset()) + sum((size - 1) * stride for size, stride in steps)
    if (size := tensor.untyped_storage().nbytes()) < (last + 1) * tensor.itemsize:
        raise RuntimeError(
            f"{name} of shape {list(tensor.shape)} has no values to read: its storage was resized "
            f"to {size} bytes"
        )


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
    """The first dimension counts the rows, and a vector is one. Too wide a row is cut evenly.

    `rows_and_width` in csrc/record/ agrees.
    """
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
    sizes = _C.moments_of(rule)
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
    shapes = _shapes(rule, parameter)
    with torch.inference_mode(False):
        return {name: _untouched_zeros(shapes[name], _TYPES[name]) for name in names}


def _untouched_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Takes no memory until it is written, so state that a checkpoint replaces costs nothing."""
    size = math.prod(shape) * dtype.itemsize
    if size < _FEWEST_BYTES_MAPPED:
        return torch.zeros(shape, dtype=dtype, device="cpu")
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"no room for {size} bytes of optimizer state") from error
    tensor = torch.frombuffer(pages, dtype=dtype).view(shape).detach()
    ops.advise_huge_pages(tensor)
    return tensor


def lacking(
    rule: str, parameter: Tensor, state: Mapping[str, Tensor], arrays: Mapping[str, bool]
) -> dict[str, Tensor]:
    """Zeros for the count and the `arrays` that this state does not have."""
    names = [] if "step" in state else ["step"]
    for name, rowwise in arrays.items():
        shape = as_rows(parameter.shape)[:1] if rowwise else parameter.shape
        # The parameter may get another shape between the optimizer's making and its first step.
        if name not in state or (state[name].shape != shape and _is_unused(state)):
            names.append(name)
    return zeros(rule, parameter, names) if names else {}


def check_sizes(
    parameter: Tensor, state: Mapping[str, Tensor], arrays: Mapping[str, bool], group: Group
) -> None:
    for name, rowwise in arrays.items():
        if state[name].numel() != (as_rows(parameter.shape)[0] if rowwise else parameter.numel()):
            named = zip(group["params"], group.get("param_names", ()), strict=False)
            subject = next((own for each, own in named if each is parameter), "a parameter")
            raise RuntimeError(
                f"{subject} has shape {list(parameter.shape)}, and its optimizer's {name} has "
                f"{list(state[name].shape)}, from before it was resized: `del "
                f"optimizer.state[parameter]` to start its state again, or {_RESIZE_STATE}"
            )


def _is_unused(state: Mapping[str, Tensor]) -> bool:
    for name, tensor in state.items():
        require_values(tensor, name)
    return not any(tensor.any() for tensor in state.values())


def complete(states: dict[Tensor, Any], group: Group) -> None:
    """Gives the group's trained parameters their state, for the tools that fill it in place."""
    for parameter in group["params"]:
        if torch.nn.parameter.is_lazy(parameter) or not parameter.requires_grad:
            continue
        if not parameter.is_cpu or parameter.dtype not in FP32_OR_LESS:
            continue
        if isinstance(parameter, FakeTensor):  # as on the meta device, nothing can fill its state
            continue
        rule, state = group["rule"], states.get(parameter, {})
        new = lacking(rule, parameter, state, arrays_of(rule, group, parameter.dtype))
        if group.get("dampening") and state.get("step", 0) != 0:
            new.pop("first_moment", None)  # its absence tells a step that the momentum is new
        if new:
            states.setdefault(parameter, {}).update(new)


def drop_abandoned(states: dict[Tensor, Any], groups: Iterable[Group]) -> None:
    """PyTorch cannot save the state of a parameter that left its group, as before a first step."""
    present = {parameter for group in groups for parameter in group["params"]}
    for parameter in [key for key in states if isinstance(key, Tensor) and key not in present]:
        # Its plain SGD keeps none at all, where ours counts the steps.
        if states[parameter].get("step") == 0 or states[parameter].keys() == {"step"}:
            del states[parameter]


@dataclass
class Loaded:
    """Hides a parameter's new state from PyTorch, which would cast it to the parameter's type."""

    state: dict[str, Tensor]


def check_saved(rule: str, parameter: Tensor, saved: dict[str, Any]) -> None:
    """It may lack what a setting adds, since that setting may be newer than the last step."""
    for name, value in saved.items():
        require_values(torch.as_tensor(value), f"the saved {name}")
    always = {"step", *arrays_of(rule, {}, parameter.dtype)}
    shapes = _shapes(rule, parameter).items()
    expected = {name: shape for name, shape in shapes if name in always or name in saved}
    found = {name: tuple(torch.as_tensor(value).shape) for name, value in saved.items()}
    if found != expected:
        columns = [{name: own[1:] for name, own in each.items()} for each in (found, expected)]
        mend = f". If the table was resized since, drop its saved state, or {_RESIZE_STATE}"
        raise ValueError(
            f"the saved state of a parameter of shape {list(parameter.shape)} holds {found}: "
            f"must hold {expected}{mend if columns[0] == columns[1] else ''}"
        )
    if not 0 <= saved["step"] < 2**62:
        raise ValueError(f"the saved step = {float(saved['step']):g}: must be a count of steps")
    if "low_half" in saved and (dtype := torch.as_tensor(saved["low_half"]).dtype) != torch.int16:
        raise ValueError(f"the saved low_half is {dtype}: must be torch.int16, since it holds bits")


def check_filled(
    parameter: Tensor,
    saved: Mapping[str, Tensor],
    saved_group: Group,
    own: Mapping[str, Tensor],
    own_group: Group,
) -> None:
    """A loader that fills the optimizer's `own` tensors skips the arrays that it has none for."""
    count = own.get("step")
    # Only a loader gives the count a version: a step does not, and a load makes a new count.
    if count is None or saved.get("step") is not count or count.is_inference():
        return
    if version_of(count) == 0 or count == 0:
        return
    needed, had = (arrays_of(g["rule"], g, parameter.dtype) for g in (saved_group, own_group))
    for name in sorted(needed.keys() - had.keys() - saved.keys()):
        setting = "rounding" if name == "low_half" else "momentum"
        raise ValueError(
            f"the state was read in place, and this optimizer had no {name} to read into: "
            f"build it with {setting}={saved_group[setting]!r}, as it was saved, and load again"
        )


def copy_of_saved(
    rule: str, parameter: Tensor, saved: dict[str, Any], own: Mapping[str, Tensor]
) -> Loaded:
    """A tensor of the optimizer's `own`, which a loader has filled in place, is not copied."""
    kept = {
        n
        for n, t in own.items()
        if t is saved.get(n) and t.dtype == _TYPES[n] and t.is_contiguous()
    }
    copies = zeros(rule, parameter, [name for name in saved if name not in {*kept, "step"}])
    for name, tensor in copies.items():
        source = torch.as_tensor(saved[name]).detach()
        tensor.add_(source) if source.is_sparse else tensor.copy_(source)
    return Loaded(saved | copies | {"step": new_count(int(saved["step"]))})


def new_count(steps: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(steps, device="cpu")
