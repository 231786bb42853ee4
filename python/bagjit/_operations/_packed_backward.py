"""The gradient of sample weights, in a call that pools a quantized table."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bagjit._extension._ops import library, ops
from bagjit._operations._backward import sample_weights_gradient
from bagjit._operations._forward import pool
from bagjit._operations._lookups import (
    NO_PADDING,
    NO_POOLING,
    SUM,
    Batch,
    Feature,
    Form,
    Lookups,
    features_of,
)
from bagjit._pytorch._handback import can_run_backward, features_apart


def packed_weights_gradient(
    tables: Sequence[Tensor],
    batch: Batch,
    packing: Sequence[int],
    companions: Sequence[Tensor | None],
) -> Tensor:
    """The last two arguments are as in `pool`."""
    if not can_run_backward(batch.grad_output):
        raise NotImplementedError(
            "the gradient of per_sample_weights over a quantized table can be neither "
            "differentiated nor batched"
        )
    gradient: Tensor = ops.packed_weights_gradient.default(
        tables, batch.arrays(), batch.layout(), packing, companions
    )
    return gradient


def _by_feature(
    tables: Sequence[Tensor],
    arrays: Sequence[Any],
    layout: Sequence[int],
    packing: Sequence[int],
    companions: Sequence[Tensor | None],
) -> Tensor:
    """The rows that a feature looks up are a float table, whose every row is looked up once."""
    indices, bags, weights, _, grad_output = arrays
    lookups = Lookups(indices, bags, weights, layout[0], features_of(layout[2:]))
    grads = grad_output.split([feature.width for feature in lookups.features], -1)
    dtype = torch.promote_types(grad_output.dtype, torch.float32)
    gradient, end = weights.new_zeros(weights.numel()), 0
    for own, grad in zip(features_apart(lookups), grads, strict=True):
        (feature,), flat = own.features, own.indices.reshape(-1)
        start, end = end, end + len(flat)
        if feature.pooling != SUM:
            continue
        each = Lookups(flat, None, None, Form.FIXED, (feature._replace(pooling=NO_POOLING),))
        rows = pool(tables, each, dtype, False, packing=packing, companions=companions)[0]
        in_order = own._replace(
            indices=torch.arange(len(flat), device="cpu").view(own.indices.shape),
            features=(Feature(0, SUM, NO_PADDING, feature.width),),
        )
        gradient[start:end] = sample_weights_gradient([rows], Batch(in_order, grad)).reshape(-1)
        if feature.padding_idx >= 0:
            gradient[start:end].masked_fill_(flat == feature.padding_idx, 0)
    return gradient.view(weights.shape)  # type: ignore[no-any-return]


library.define(
    "packed_weights_gradient(Tensor[] tables, Tensor?[] arrays, SymInt[] layout, int[] packing, "
    "Tensor?[] companions) -> Tensor"
)
library.impl("packed_weights_gradient", _by_feature, "CPU")
torch.library.register_fake(
    "bagjit::packed_weights_gradient",
    lambda tables, arrays, *rest: arrays[2].new_empty(arrays[2].shape),
)
