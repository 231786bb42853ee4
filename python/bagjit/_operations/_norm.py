"""LayerNorm and RMSNorm with their gradients."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as pytorch

from bagjit._extension._ops import ops
from bagjit._operations._backward import save_for_backward
from bagjit._operations._leaves import with_accumulators
from bagjit._plan import MAX_WIDTH
from bagjit._pytorch import _handback
from bagjit._pytorch._torch_private import bound_function

LAYER, RMS = range(2)
# What PyTorch's RMSNorm takes for every type that it computes in fp32.
DEFAULT_RMS_EPS = torch.finfo(torch.float32).eps

_norm_forward = bound_function(ops.norm_forward.default)


def can_normalize(input: Tensor, shape: Sequence[int], *parameters: Tensor | None) -> bool:
    return (
        _handback.can_run(input, *parameters)
        and all(t is None or t.dtype in _handback.FP32_OR_LESS for t in (input, *parameters))
        and 0 < math.prod(shape) <= MAX_WIDTH
    )


def check_parameters(shape: Sequence[int], weight: Tensor | None, bias: Tensor | None) -> None:
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None and parameter.shape != tuple(shape):
            raise RuntimeError(
                f"{name} has shape {list(parameter.shape)}: must be normalized_shape, {list(shape)}"
            )


def normalize(
    input: Tensor,
    shape: Sequence[int],
    kind: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    if not shape or input.shape[-len(shape) :] != tuple(shape):
        raise RuntimeError(
            f"input has shape {list(input.shape)}: must end in normalized_shape, {list(shape)}, "
            "which needs a dimension or more"
        )
    check_parameters(shape, weight, bias)
    run: Any
    if torch.compiler.is_compiling():
        run = ops.norm.default
    else:
        run = _apply_norm if torch.is_grad_enabled() else _norm_forward
    output: Tensor = run(input, len(shape), kind, weight, bias, eps)
    return output


def in_pytorch(
    input: Tensor, row_dims: int, kind: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """In fp32, since PyTorch refuses some mixes of types that we take."""
    shape = list(input.shape[-row_dims:])
    weight, bias = (None if t is None else t.float() for t in (weight, bias))
    if kind == RMS:
        return pytorch.rms_norm(input.float(), shape, weight, eps)
    return pytorch.layer_norm(input.float(), shape, weight, bias, eps)


def _setup(ctx: Any, inputs: Sequence[Any], output: object = None) -> None:
    input, row_dims, kind, weight, bias, eps = inputs
    save_for_backward(ctx, input, weight, bias)
    ctx.settings = row_dims, kind, eps


def _backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    try:
        input, weight, bias = ctx.saved_tensors
    except RuntimeError as error:
        if "inplace operation" not in str(error):
            raise
        # PyTorch's 16-bit RMSNorm allows this change, since it happens to keep an fp32 copy.
        raise RuntimeError(
            f"{error}\nA bagjit norm keeps its input for backward, with no copy: "
            "write h = h + norm(h) for h += norm(h)"
        ) from None
    row_dims, kind, eps = ctx.settings
    needed = [ctx.needs_input_grad[position] for position in (0, 3, 4)]
    if _handback.can_run_backward(grad_output):
        found = ops.norm_backward.default(
            grad_output, input, row_dims, kind, weight, bias, eps, any(needed[1:])
        )
    else:
        found = _handback.gradients(
            lambda x, w, b: in_pytorch(x, row_dims, kind, w, b, eps),
            (input, weight, bias),
            needed,
            grad_output,
        )
    grad_input, grad_weight, grad_bias = (
        gradient if need else None for gradient, need in zip(found, needed, strict=True)
    )
    return grad_input, None, None, grad_weight, grad_bias, None


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        _setup(ctx, inputs)
        return _norm_forward(*inputs)

    backward = staticmethod(_backward)


_apply_norm = with_accumulators(_Norm.apply)
torch.library.register_autograd("bagjit::norm", _backward, setup_context=_setup)
