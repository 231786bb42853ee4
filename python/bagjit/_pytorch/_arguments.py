"""Reads PyTorch's arguments, and refuses bad ones with the exception types that PyTorch uses."""

import functools
from collections.abc import Callable
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from bagjit._plan import (
    ABSENT,
    MAX,
    NO_PADDING,
    NO_POOLING,
    POOLINGS,
    SUM,
    UNPACKED,
    UNPOOLED,
    Block,
    Feature,
    Form,
    Lookups,
    Plan,
    encode,
    input_at,
)
from bagjit._pytorch._torch_private import NestedTensor, jagged_dimension, known_lengths


class BadIndexError(IndexError, RuntimeError):
    """PyTorch raises the first of these for `embedding`, and the second for `embedding_bag`."""


def require_tensor(name: str, given: object, or_none: bool = False) -> None:
    """It may be anything that stands for a tensor, such as a tracer's proxy."""
    if isinstance(given, Tensor) or (or_none and given is None):
        return
    if not hasattr(type(given), "__torch_function__"):
        found = "None" if given is None else f"a {type(given).__name__}"
        has_numbers = isinstance(given, int | float | list | tuple) or hasattr(given, "__array__")
        mend = ", so pass it through torch.as_tensor" if has_numbers else ""
        raise TypeError(f"{name} is {found}: must be a tensor{mend}")


def require_bag_tensors(input: object, offsets: object, sample_weights: object) -> None:
    require_tensor("input", input)
    require_tensor("offsets", offsets, True)
    require_tensor("per_sample_weights", sample_weights, True)


def require_integers(*tensors: Tensor | None) -> None:
    """Joining or casting them would hide a type that the operators refuse."""
    for own in tensors:
        if own is not None and (
            own.is_floating_point() or own.is_complex() or own.dtype == torch.bool
        ):
            raise RuntimeError(f"indices and bags must be integers, not {own.dtype}")


@functools.lru_cache(maxsize=1024, typed=True)
def plan_of_table(
    mode: str | EllipsisType,
    has_offsets: bool,
    include_last_offset: bool,
    padding_idx: int | None,
    sparse: bool = False,
    by_freq: bool = False,
    packed: tuple[int, int, torch.dtype] | None = None,
    scores: bool = False,
) -> str | None:
    """For a direct call, whose C++ checks the tensors. None leaves odd settings to Python.

    The tensors are the weight, indices, offsets and sample weights, and `...` is no pooling.
    `packed` has a quantized table's code, width and output type: its layout and row map then follow
    the weight.
    """
    pooling = NO_POOLING if isinstance(mode, EllipsisType) else POOLINGS.get(mode)
    if pooling is None or (pooling == MAX and (sparse or by_freq)):
        return None
    if padding_idx is not None and not (type(padding_idx) is int and padding_idx >= 0):
        return None
    padding = NO_PADDING if padding_idx is None else padding_idx
    code, width, dtype = packed or (UNPACKED, 0, None)
    tables, layout, row_map = (3, 1, 2) if packed else (1, ABSENT, ABSENT)
    feature = Feature(0, pooling, padding, width, bool(sparse), bool(by_freq), reads_padding=scores)
    feature = feature._replace(code=code, layout=layout, row_map=row_map)
    form = Form.OFFSETS if include_last_offset else Form.STARTS
    own = input_at(tables, tables + 1, tables + 2, form if has_offsets else Form.FIXED)
    return encode(Plan(tables + 3, tables, (Block(dtype, (feature,), (own,)),), scores=scores))


def form_of(input: Tensor, offsets: Tensor | None, include_last_offset: bool) -> int:
    dims = input.ndim
    if dims == 1:
        if offsets is None:
            raise ValueError("offsets = None: must be a 1-D tensor when input is 1-D")
        if offsets.ndim != 1:
            raise ValueError(f"offsets has {offsets.ndim} dimensions: must have 1")
        return Form.OFFSETS if include_last_offset else Form.STARTS
    if dims != 2:
        raise ValueError(f"input has {dims} dimensions: must have 1 or 2")
    if offsets is not None:
        raise ValueError("offsets must be None when input is 2-D, since each row is a bag")
    return Form.FIXED


def pooling_of(mode: str, sparse: bool = False, scale_grad_by_freq: bool = False) -> int:
    pooling = POOLINGS.get(mode)
    if pooling is None:
        raise ValueError(f"mode = {mode!r}: must be 'sum', 'mean' or 'max'")
    if pooling == MAX and (sparse or scale_grad_by_freq):
        raise ValueError("mode = 'max': supports neither sparse nor scale_grad_by_freq")
    return pooling


def padding_of(padding_idx: int | None, rows: int, error: type[Exception] = RuntimeError) -> int:
    if padding_idx is None:
        return NO_PADDING
    if not -rows <= padding_idx < rows:
        raise error(
            f"padding_idx = {padding_idx}: must be in [{-rows}, {rows}), the rows of the table"
        )
    return padding_idx + rows if padding_idx < 0 else padding_idx


def check_sample_weights(sample_weights: Tensor, input: Tensor, pooling: int) -> None:
    if sample_weights.shape != input.shape:
        raise ValueError(
            f"per_sample_weights has shape {list(sample_weights.shape)}: "
            f"must have that of the indices, {list(input.shape)}"
        )
    if pooling != SUM:
        raise NotImplementedError("per_sample_weights: is only supported for mode='sum'")


def unnest(input: Any, sample_weights: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """The indices, the B + 1 offsets and the sample weights of a jagged input."""
    if sample_weights is not None:
        if not sample_weights.is_nested:
            raise ValueError("per_sample_weights must be nested when input is")
        sample_weights = _without_holes(sample_weights).values()
    input = _without_holes(input)
    return input.values(), input.offsets(), sample_weights


def _without_holes(nested: Any) -> Any:
    return nested if nested.lengths() is None else nested.contiguous()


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
