"""Loads the C++ operators, and tells PyTorch's tracers the shapes of their results."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

_Shapes = TypeVar("_Shapes", bound=Callable[..., object])

torch.ops.load_library(str(Path(__file__).parents[1] / "_C.so"))
ops = torch.ops.bagjit
library = torch.library.Library("bagjit", "FRAGMENT")

# Only our own autograd functions call these, so PyTorch's guard against a missing formula is waste.
for _name in ("pool_forward", "norm_forward"):
    library.impl(_name, torch.library.fallthrough_kernel, "Autograd")

# These read a negated tensor themselves. PyTorch would copy it, even from a storage that is gone.
for _name in (
    *("pool", "pool_forward", "pool_backward", "hash_ids"),
    *("norm_backward", "input_block_backward", "quantize", "dequantize", "fp8_scale"),
):
    library.impl(_name, torch.library.fallthrough_kernel, "Negative")


def register_shapes(name: str) -> Callable[[_Shapes], _Shapes]:
    """PyTorch also calls these if one real argument is on the meta device, and keeps the result."""

    def register(shapes: _Shapes) -> _Shapes:
        def checked(*arguments: object) -> object:
            results = shapes(*arguments)
            if "meta" in _devices_of(arguments) and "cpu" in _devices_of(results):
                raise RuntimeError(f"{name} got tensors on both the CPU and the meta device")
            return results

        torch.library.register_fake(name, checked)
        return shapes

    return register


def _devices_of(value: object) -> set[str]:
    if isinstance(value, list | tuple):
        return {device for each in value for device in _devices_of(each)}
    return {value.device.type} if isinstance(value, Tensor) else set()


@register_shapes("bagjit::hash_ids")
def _hash_ids(ids: Tensor, *settings: object) -> Tensor:
    return ids.new_empty(ids.shape, dtype=torch.int64)


@register_shapes("bagjit::renorm_")
def _renorm(*arguments: object) -> None:
    return None


@register_shapes("bagjit::norm")
def _norm(input: Tensor, *settings: object) -> Tensor:
    return input.new_empty(input.shape)


def _norm_gradients(
    grad_input: Tensor, weight: Tensor | None, bias: Tensor | None, for_parameters: bool
) -> tuple[Tensor, ...]:
    return grad_input, *(
        parameter.new_empty(parameter.shape)
        if parameter is not None and for_parameters
        else grad_input.new_empty(0, dtype=torch.float32)
        for parameter in (weight, bias)
    )


@register_shapes("bagjit::norm_backward")
def _norm_backward(
    grad_output: Tensor,
    input: Tensor,
    row_dims: int,
    kind: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    for_parameters: bool,
) -> tuple[Tensor, ...]:
    return _norm_gradients(input.new_empty(input.shape), weight, bias, for_parameters)


@register_shapes("bagjit::input_block")
def _input_block(tables: Sequence[Tensor], indices: Sequence[Tensor], *others: object) -> Tensor:
    dtype = tables[0].dtype if len({table.dtype for table in tables}) == 1 else torch.float32
    return tables[0].new_empty((*indices[0].shape, tables[0].shape[1]), dtype=dtype)


@register_shapes("bagjit::input_block_backward")
def _input_block_backward(
    grad_output: Tensor,
    tables: object,
    indices: object,
    kind: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    for_parameters: bool,
) -> tuple[Tensor, ...]:
    grad_sum = grad_output.new_empty(grad_output.shape, dtype=torch.float32)
    return _norm_gradients(grad_sum, weight, bias, for_parameters)
