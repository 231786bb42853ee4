"""Reads the arguments of a call of one table, for the modules that have no function in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bagjit._operations._lookups import NO_POOLING, Feature, Form, Lookups
from bagjit._pytorch._arguments import check_sample_weights, form_of, pooling_of, unnest
from bagjit._pytorch._torch_private import NestedTensor, jagged_dimension, known_lengths

UNPOOLED = "none"  # the mode of a table with no bags


def call_of(
    table: Any, input: Tensor, offsets: Tensor | None, weights: Tensor | None, padding: int
) -> Lookups:
    own = table.__dict__
    mode = own.get("mode", UNPOOLED)
    if mode != UNPOOLED:
        pooling_of(mode, own.get("sparse", False), own.get("scale_grad_by_freq", False))
    last_offset = own.get("include_last_offset", False)
    return lookups_in(input, offsets, weights, mode, last_offset, padding, table.embedding_dim)


def lookups_in(
    input: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    mode: str,
    include_last_offset: bool,
    padding: int,
    width: int,
) -> Lookups:
    if mode == UNPOOLED:
        return Lookups(input, None, None, Form.FIXED, (Feature(0, NO_POOLING, padding, width),))
    if type(input) is NestedTensor:
        input, offsets, weights = unnest(input, weights)
        include_last_offset = True
    form = form_of(input, offsets, include_last_offset)
    pooling = pooling_of(mode)
    if weights is not None:
        check_sample_weights(weights, input, pooling)
    return Lookups(input, offsets, weights, form, (Feature(0, pooling, padding, width),))


def over_values(look_up: Callable[[Tensor], Tensor], input: Any) -> Tensor:
    """An unpooled lookup, which keeps the structure of a jagged input."""
    if type(input) is not NestedTensor or jagged_dimension(input) != 1:
        return look_up(input)
    return torch.nested.nested_tensor_from_jagged(
        look_up(input.values()), input.offsets(), input.lengths(), **known_lengths(input)
    )
