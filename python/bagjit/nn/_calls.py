"""Reads the arguments of a call of one table, for the modules that have no function in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bagjit._plan import NO_POOLING, Feature, Form, Lookups
from bagjit._pytorch._arguments import (
    check_sample_weights,
    form_of,
    pooling_of,
    require_bag_tensors,
    unnest,
)
from bagjit._pytorch._torch_private import NestedTensor, jagged_dimension, known_lengths

UNPOOLED = "none"  # the mode of a table with no bags


def lookups_of_table(
    feature: Feature,
    input: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    include_last_offset: bool,
) -> Lookups:
    require_bag_tensors(input, offsets, weights)
    if feature.pooling == NO_POOLING:
        return Lookups(input, None, None, Form.FIXED, (feature,))
    if type(input) is NestedTensor:
        input, offsets, weights = unnest(input, weights)
        include_last_offset = True
    form = form_of(input, offsets, include_last_offset)
    if weights is not None:
        check_sample_weights(weights, input, feature.pooling)
    return Lookups(input, offsets, weights, form, (feature,))


def pooling_in(mode: str, sparse: bool = False, by_freq: bool = False) -> int:
    return NO_POOLING if mode == UNPOOLED else pooling_of(mode, sparse, by_freq)


def over_values(look_up: Callable[[Tensor], Tensor], input: Any) -> Tensor:
    """An unpooled lookup, which keeps the structure of a jagged input."""
    if type(input) is not NestedTensor or jagged_dimension(input) != 1:
        return look_up(input)
    return torch.nested.nested_tensor_from_jagged(
        look_up(input.values()), input.offsets(), input.lengths(), **known_lengths(input)
    )
