"""The gradients of `bagjit::input_block`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as pytorch

from bagjit._extension._ops import ops
from bagjit._gradients._holders import note_data_parallel
from bagjit._operations import _norm
from bagjit._operations._backward import save_for_backward
from bagjit._operations._tickets import gradients_with_tickets
from bagjit._plan import (
    ABSENT,
    NO_PADDING,
    NO_POOLING,
    SPARSE,
    Block,
    Feature,
    Form,
    Plan,
    encode,
    input_at,
)
from bagjit._pytorch import _handback

NO_NORM = -1
input_block = ops.input_block.default


def _setup(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    tables, indices, kind, weight, bias, eps, paddings, routes, by_freq, _ = inputs
    note_data_parallel(*tables)
    # Only a norm's backward reads the tables, which may otherwise change meanwhile.
    save_for_backward(ctx, weight, bias, *indices, *(() if kind == NO_NORM else tables))
    ctx.call = tables, kind, eps, list(zip(paddings, routes, by_freq, strict=True))


def _backward(ctx: Any, grad_output: Tensor) -> tuple[Any, ...]:
    tables, kind, eps, settings = ctx.call
    weight, bias, *saved = ctx.saved_tensors
    indices, read = saved[: len(tables)], saved[len(tables) :]
    needed = [*ctx.needs_input_grad[0], *ctx.needs_input_grad[3:5]]
    result: list[Any] = [
        [None] * len(n) if isinstance(n, list) else None for n in ctx.needs_input_grad
    ]

    def in_pytorch(*inputs: Any) -> Tensor:
        terms = [
            pytorch.embedding(
                rows, table, None if pad == NO_PADDING else pad, None, 2.0, by_freq, route == SPARSE
            ).float()
            for rows, table, (pad, route, by_freq) in zip(indices, inputs, settings, strict=False)
        ]
        total = sum(terms[1:], terms[0])
        if kind == NO_NORM:
            return total
        return _norm.in_pytorch(total, 1, kind, inputs[-2], inputs[-1], eps)

    if not _handback.can_run_backward(grad_output):
        found = _handback.gradients(in_pytorch, [*tables, weight, bias], needed, grad_output)
        result[0], result[3:5] = found[:-2], found[-2:]
        return tuple(result)

    grad_sum = grad_output
    if kind != NO_NORM:
        grad_sum, *found = ops.input_block_backward.default(
            grad_output, read, indices, kind, weight, bias, eps, any(needed[-2:])
        )
        result[3:5] = [g if need else None for g, need in zip(found, needed[-2:], strict=True)]
    count = len(tables)
    blocks = tuple(
        Block(
            None,
            (Feature(term, NO_POOLING, padding_idx, gradient=route, by_freq=by_freq),),
            (input_at(count + 1 + term, ABSENT, ABSENT, Form.FIXED),),
        )
        for term, (padding_idx, route, by_freq) in enumerate(settings)
    )
    plan = encode(Plan(2 * count + 1, count + 1, blocks))
    tensors, grads = [*tables, None, *indices], [grad_sum.contiguous()] * count  # None: the anchor
    found = gradients_with_tickets(plan, tensors, grads, needed[:count] + [False] * (count + 1))
    result[0], result[-1] = found[:count], found[count]
    return tuple(result)


torch.library.register_autograd("bagjit::input_block", _backward, setup_context=_setup)
