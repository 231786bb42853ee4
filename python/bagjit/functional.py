"""PyTorch's functions of the same names, on generated kernels, with two of our own.

Each of the first has PyTorch's signature, and hands back to PyTorch a call that it cannot run.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as _pytorch

from bagjit import _C
from bagjit._extension._native import is_watched
from bagjit._extension._ops import ops
from bagjit._ids._maps import as_ids, hash_settings
from bagjit._operations import _norm
from bagjit._operations._checks import renorm
from bagjit._operations._dot import dot, over_queries
from bagjit._operations._pool import attach, pool
from bagjit._plan import NO_POOLING, SUM, Feature, Form, Lookups, Scored
from bagjit._pytorch import _captured
from bagjit._pytorch._arguments import (
    lookups_of_table,
    over_values,
    padding_of,
    plan_of_table,
    pooling_of,
    require_bag_tensors,
    require_tensor,
    unnest,
)
from bagjit._pytorch._handback import can_run, dot_in_pytorch, is_table, own_bags
from bagjit._pytorch._torch_private import NestedTensor, jagged_dimension

__all__ = ["embedding", "embedding_bag", "embedding_dot", "hash_ids", "layer_norm", "rms_norm"]


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The sum, mean or max of each bag of rows, computed in fp32 and rounded once.

    Args:
        input: [B, L] indices; with `offsets`, [N]; or a jagged tensor.
        weight: The [rows, D] table.
        offsets: Where each bag starts, from 0 and never falling.
        max_norm: The rows that are looked up are first shrunk to this norm, in place.
        norm_type: The p of that p-norm.
        scale_grad_by_freq: Whether a row's gradient is divided by its count in the call.
        mode: "sum", "mean" or "max".
        sparse: Whether the table's gradient is a sparse tensor.
        per_sample_weights: For a sum, a weight for each index, in any float type.
        include_last_offset: Whether `offsets` ends with the end of the last bag.
        padding_idx: A row that is left out of its bag, and gets no gradient.
    """
    if max_norm is None and not is_watched():
        row = padding_idx and _from_the_start(padding_idx, weight)
        plan = plan_of_table(
            mode, offsets is not None, include_last_offset, row, sparse, scale_grad_by_freq
        )
        if results := _C.pool(plan, (weight, input, offsets, per_sample_weights), attach):
            return results[0]

    require_bag_tensors(input, offsets, per_sample_weights)
    require_tensor("weight", weight)
    if type(input) is NestedTensor and input.ndim == 2:
        input, offsets, per_sample_weights = unnest(input, per_sample_weights)
        include_last_offset = True
    if not (can_run(input, weight, offsets, per_sample_weights) and is_table(weight, ValueError)):
        theirs = _captured if _captured.is_capturing(input) else _pytorch
        if theirs is _pytorch:
            given = input, offsets, per_sample_weights, include_last_offset
            input, per_sample_weights = own_bags(*given)
        return theirs.embedding_bag(  # type: ignore[no-any-return]
            input,
            weight,
            offsets,
            max_norm,
            norm_type,
            scale_grad_by_freq,
            mode,
            sparse,
            per_sample_weights,
            include_last_offset,
            padding_idx,
        )
    pooling = pooling_of(mode, sparse, scale_grad_by_freq)
    padding = padding_of(padding_idx, weight.shape[0])
    feature = Feature(0, pooling, padding, gradient=bool(sparse), by_freq=bool(scale_grad_by_freq))
    lookups = lookups_of_table(feature, input, offsets, per_sample_weights, include_last_offset)
    if max_norm is not None:
        renorm(weight, input, offsets, lookups.form, max_norm, norm_type)
    return pool([weight], lookups)[0]


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The row of each index. A row's gradient is summed in fp32 and rounded once.

    Args:
        input: Indices of any shape.
        weight: The [rows, D] table.
        padding_idx: A row that is read as it is stored, and gets no gradient.
        max_norm: The rows that are looked up are first shrunk to this norm, in place.
        norm_type: The p of that p-norm.
        scale_grad_by_freq: Whether a row's gradient is divided by its count in the call.
        sparse: Whether the table's gradient is a sparse tensor.
    """
    if max_norm is None and not is_watched():
        row = padding_idx and _from_the_start(padding_idx, weight)
        plan = plan_of_table(..., False, False, row, sparse, scale_grad_by_freq)
        if results := _C.pool(plan, (weight, input, None, None), attach):
            return results[0]

    require_tensor("input", input)
    require_tensor("weight", weight)
    options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
    if type(input) is NestedTensor and jagged_dimension(input) == 1:
        return over_values(lambda values: embedding(values, weight, *options), input)
    if not (can_run(input, weight) and is_table(weight, RuntimeError)):
        return _pytorch.embedding(input, weight, *options)
    padding = padding_of(padding_idx, weight.shape[0], AssertionError)
    if max_norm is not None:
        renorm(weight, input, None, Form.FIXED, max_norm, norm_type)
    feature = Feature(
        0, NO_POOLING, padding, gradient=bool(sparse), by_freq=bool(scale_grad_by_freq)
    )
    return pool([weight], Lookups(input, None, None, Form.FIXED, (feature,)))[0]


def _from_the_start(padding_idx: int, weight: Tensor) -> int:
    is_from_the_end = type(padding_idx) is int and padding_idx < 0 and isinstance(weight, Tensor)
    return padding_idx + len(weight) if is_from_the_end and weight.ndim else padding_idx


def embedding_dot(
    input: Tensor | None,
    weight: Tensor,
    query: Tensor,
    offsets: Tensor | None = None,
    *,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """Each index's row times its query, with no copy of the rows in forward or in backward.

    It is `(embedding(input, weight) * query[..., None, :]).sum(-1)`, computed in fp32 and rounded
    once.

    Args:
        input: [..., K] indices; with `offsets`, [N]; or a jagged tensor. None scores every row.
        weight: The [rows, D] table.
        query: [..., D], or [B, D] for B bags, in any float type.
        offsets: Where each query's indices start.
        include_last_offset: Whether `offsets` ends with the end of the last bag. Indices past that
            score 0.
        padding_idx: A row that is scored as it is stored, and gets no gradient.
        max_norm: The rows that are scored are first shrunk to this norm, in place.
        norm_type: The p of that p-norm.
        scale_grad_by_freq: Whether a row's gradient is divided by its count in the call.
        sparse: Whether the table's gradient is a sparse tensor.

    Returns:
        Scores of the query's type, in the shape of `input`, or [..., rows] if that is None.
    """
    if isinstance(query, torch.fx.Proxy):  # one node, since a proxy has no shape to check
        options = {
            "include_last_offset": include_last_offset,
            "padding_idx": padding_idx,
            "max_norm": max_norm,
            "norm_type": norm_type,
            "scale_grad_by_freq": scale_grad_by_freq,
            "sparse": sparse,
        }
        given = input, weight, query, offsets
        return query.tracer.create_proxy("call_function", embedding_dot, given, options)
    is_plain = max_norm is None and input is not None and not is_watched()
    if is_plain and (padding_idx is None or 0 <= padding_idx < len(weight)):
        settings = offsets is not None, include_last_offset, padding_idx, sparse, scale_grad_by_freq
        plan = plan_of_table("sum", *settings, None, True)
        if results := _C.pool(plan, (weight, input, offsets, query), attach):
            return results[0]

    require_tensor("weight", weight)
    has_kernels = is_table(weight, ValueError)
    padding = padding_of(padding_idx, weight.shape[0])
    feature = Feature(
        0, SUM, padding, 0, bool(sparse), bool(scale_grad_by_freq), reads_padding=True
    )

    def score(indices: Tensor | None, bags: Tensor | None, form: int, queries: Tensor) -> Tensor:
        is_ours = has_kernels and can_run(indices, weight, queries, bags)
        if max_norm is not None:
            rows = (
                torch.arange(len(weight), device=weight.device)[None]
                if indices is None
                else indices
            )
            if is_ours:
                renorm(weight, rows, bags, form, max_norm, norm_type)
            else:
                rows = own_bags(rows, bags, None, form == Form.OFFSETS)[0]
                _pytorch.embedding(rows, weight, None, max_norm, norm_type)
        scored = Scored(indices, bags, form, feature)
        return (
            dot([weight], scored, queries) if is_ours else dot_in_pytorch(scored, weight, queries)
        )

    return over_queries(score, weight.shape[1], input, query, offsets, include_last_offset)


def hash_ids(ids: Tensor, rows: int) -> Tensor:
    """Folds each 64-bit id into [0, rows), as a hashed table does in Python and in C++.

    Args:
        ids: Of any shape and integer type.
        rows: The table's number of rows.
    """
    if rows < 1:
        raise ValueError(f"rows = {rows}: must be at least 1")
    hashed: Tensor = ops.hash_ids.default(as_ids(ids), None, Form.FIXED, hash_settings(rows, None))
    return hashed


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """LayerNorm over the last dimensions, computed in fp32 and rounded once.

    Args:
        input: Its shape ends with `normalized_shape`.
        normalized_shape: The sizes of the dimensions to normalize.
        weight: Multiplies the result. It has that shape, and any float type.
        bias: Is added last. It has that shape, and any float type.
        eps: Is added to the variance.
    """
    if not _norm.can_normalize(input, normalized_shape, weight, bias):
        return _pytorch.layer_norm(input, normalized_shape, weight, bias, eps)
    return _norm.normalize(input, normalized_shape, _norm.LAYER, weight, bias, eps)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """RMSNorm over the last dimensions, computed in fp32 and rounded once.

    Args:
        input: Its shape ends with `normalized_shape`.
        normalized_shape: The sizes of the dimensions to normalize.
        weight: Multiplies the result. It has that shape, and any float type.
        eps: Is added to the mean square. None gives PyTorch's default.
    """
    if not _norm.can_normalize(input, normalized_shape, weight):
        return _pytorch.rms_norm(input, normalized_shape, weight, eps)
    eps = _norm.DEFAULT_RMS_EPS if eps is None else eps
    return _norm.normalize(input, normalized_shape, _norm.RMS, weight, None, eps)
