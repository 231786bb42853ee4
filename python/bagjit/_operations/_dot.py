"""Scores: each looked-up row times its bag's query. Their two ways in, shapes and gradients.

A call is that of a weighted sum over one table, with the queries in place of the sample weights.
One that scores every row names the queries in place of the indices too. With the scores' gradient
as the weights, that sum is the queries' gradient, and its backward from the queries is the table's.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional as pytorch

from bagjit import _C
from bagjit._extension._native import is_watched
from bagjit._extension._ops import library, ops, register_shapes
from bagjit._gradients._holders import held, note_data_parallel
from bagjit._operations._backward import Tensors
from bagjit._operations._pool import run, when_traced
from bagjit._operations._saving import note_saved_tables, save_for_backward, saved_with_tables
from bagjit._operations._tickets import gradients_with_tickets, with_tickets
from bagjit._plan import (
    ABSENT,
    MAX_LOOKUPS,
    NO_PADDING,
    SPARSE,
    SUM,
    UNPACKED,
    Block,
    Feature,
    Form,
    Lookups,
    Plan,
    call_of,
    decode,
    encode,
    input_at,
)
from bagjit._pytorch import _handback
from bagjit._pytorch._arguments import BadIndexError
from bagjit._pytorch._torch_private import call_backward_directly

library.impl("dot", torch.library.fallthrough_kernel, "Negative")


def dot(
    tables: Sequence[Tensor],
    feature: Feature,
    indices: Tensor | None,
    bags: Tensor | None,
    form: int,
    queries: Tensor,
) -> Tensor:
    """`queries` is a matrix. The scores have the shape of `indices`, or a row for each query."""
    if is_compiling():
        tables, (feature,) = with_tickets(tables, (feature,))
    tensors = [*tables, *(each for each in (indices, bags) if each is not None), queries]
    plan = _plan_of(
        feature, len(tables), indices is not None, bags is not None, form, queries.dtype
    )
    scores = None if is_watched() else _directly(plan, tensors)
    try:
        return ops.dot.default(tensors, plan) if scores is None else scores
    except IndexError as error:
        raise BadIndexError(*error.args) from None


def dot_if_plain(
    input: Tensor,
    weight: Tensor,
    query: Tensor,
    offsets: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None,
    sparse: bool,
    by_freq: bool,
) -> Tensor | None:
    """The usual call on a float table, whose C++ checks the tensors. None leaves it to Python."""
    if padding_idx is not None and not 0 <= padding_idx < len(weight):
        return None
    form = Form.FIXED if offsets is None else Form.OFFSETS if include_last_offset else Form.STARTS
    plan = _plan_of_floats(padding_idx, sparse, by_freq, form, query.dtype)
    return None if plan is None else _directly(plan, (weight, input, offsets, query))


def feature_of_floats(padding: int, sparse: bool, by_freq: bool) -> Feature:
    return Feature(0, SUM, padding, 0, bool(sparse), bool(by_freq), reads_padding=True)


@functools.lru_cache(maxsize=1024)
def _plan_of_floats(
    padding_idx: int | None, sparse: bool, by_freq: bool, form: int, dtype: torch.dtype
) -> str | None:
    feature = feature_of_floats(NO_PADDING if padding_idx is None else padding_idx, sparse, by_freq)
    return _plan_of(feature, 1, True, True, form, dtype) if dtype in _handback.FLOATS else None


def _plan_of(
    feature: Feature, tables: int, has_indices: bool, has_bags: bool, form: int, dtype: torch.dtype
) -> str:
    last = tables + int(has_indices) + int(has_bags)
    own = input_at(tables, tables + 1 if has_bags else ABSENT, last, form)
    return encode(Plan(last + 1, tables, (Block(dtype, (feature,), (own,)),)))


def _directly(plan: str, tensors: Sequence[Any]) -> Tensor | None:
    scores = _C.dot(plan, tensors)
    if scores is None or not torch.is_grad_enabled():
        return scores
    trains = tensors[0].requires_grad or tensors[-1].requires_grad
    return _attach(plan, (scores,), *tensors) if trains else scores


def _parts_of(plan: str, tensors: Tensors) -> tuple[Feature, Tensor | None, Tensor | None, int]:
    """The feature, the indices, the bags and their form."""
    ((feature, own),) = decode(plan).blocks[0].pairs()
    indices, bags, last, form = own.indices, own.bags, own.sample_weights, own.form
    given = (None if at in (ABSENT, last) else tensors[at] for at in (indices.tensor, bags.tensor))
    return feature, next(given), next(given), form


@register_shapes("bagjit::dot")
def _shape(tensors: Sequence[Tensor], plan: str) -> Tensor:
    for notify in when_traced:
        notify()
    feature, indices, _, _ = _parts_of(plan, tensors)
    queries = tensors[-1]
    if indices is None:
        rows = tensors[feature.table if feature.row_map == ABSENT else feature.row_map].shape[0]
        return queries.new_empty((queries.shape[0], rows))
    return queries.new_empty(indices.shape)


def _save(ctx: Any, plan: str, tensors: Sequence[Tensor], for_queries: bool) -> None:
    if held:
        note_data_parallel(tensors[0])
    # Only the queries' gradient reads the table, which may otherwise change meanwhile.
    unsaved = 0 if for_queries else decode(plan).tables
    note_saved_tables(ctx, tensors[:1] if for_queries else ())
    save_for_backward(ctx, *tensors[unsaved:])
    ctx.call = plan, tuple(tensors[:unsaved])


def _gradients(ctx: Any, grad: Tensor, needed: Sequence[bool]) -> list[Tensor | None]:
    plan, unsaved = ctx.call
    *tensors, queries = unsaved + saved_with_tables(ctx)
    feature, indices, bags, form = _parts_of(plan, tensors)
    found: list[Tensor | None] = [None] * len(needed)
    if feature.code == UNPACKED and not _handback.can_run_backward(grad):

        def again(table: Tensor, queries: Tensor) -> Tensor:
            return dot_in_pytorch(table, feature, indices, bags, form, queries)

        wanted = needed[0], needed[-1]
        found[0], found[-1] = _handback.gradients(again, (tensors[0], queries), wanted, grad)
        return found

    grad, tables = grad.contiguous(), decode(plan).tables
    if indices is None:
        plan, tensors = _sum_of_every_row(tensors[:tables], feature, grad, queries.dtype)
    else:
        tensors.append(grad)
    if True in needed[:tables]:
        flags = [*needed[:tables], *[False] * (len(tensors) - tables)]
        found[:tables] = gradients_with_tickets(plan, tensors, (queries,), flags)[:tables]
    if needed[-1]:
        found[-1] = run(plan, tensors)[0]
    return found


def _sum_of_every_row(
    tables: list[Tensor], feature: Feature, weights: Tensor, dtype: torch.dtype
) -> tuple[str, list[Tensor]]:
    if not is_compiling() and weights.numel() > MAX_LOOKUPS:
        raise RuntimeError(f"{weights.numel()} scores: at most {MAX_LOOKUPS} can have a gradient")
    rows = torch.arange(weights.shape[1], dtype=torch.int32, device="cpu").expand(weights.shape)
    return call_of(tables, Lookups(rows.contiguous(), None, weights, Form.FIXED, (feature,)), dtype)


class Dot(torch.autograd.Function):
    """Gives their gradient to scores that are already computed."""

    @staticmethod
    def forward(ctx: Any, plan: str, scores: tuple[Tensor], *tensors: Tensor) -> Tensor:
        _save(ctx, plan, tensors, ctx.needs_input_grad[-1])
        return scores[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_gradients(ctx, grads[0], ctx.needs_input_grad[2:])


call_backward_directly(Dot)
_attach: Callable[..., Tensor] = super(torch.autograd.Function, Dot).apply  # as for `Pool`


def _save_for_operator(ctx: Any, inputs: tuple[list[Tensor], str], output: Tensor) -> None:
    tensors, plan = inputs
    _save(ctx, plan, tensors, tensors[-1].requires_grad)


def _backward_of_operator(ctx: Any, grad: Tensor) -> tuple[list[Tensor | None], None]:
    return _gradients(ctx, grad, ctx.needs_input_grad[0]), None


torch.library.register_autograd(
    "bagjit::dot", _backward_of_operator, setup_context=_save_for_operator
)


def dot_in_pytorch(
    table: Tensor,
    feature: Feature,
    indices: Tensor | None,
    bags: Tensor | None,
    form: int,
    queries: Tensor,
) -> Tensor:
    """`dot` on a float table from PyTorch's operators, which copy the rows."""
    wide = functools.reduce(torch.promote_types, (table.dtype, queries.dtype, torch.float32))
    dtype, queries = queries.dtype, queries.to(wide)
    padding = None if feature.padding_idx == NO_PADDING else feature.padding_idx
    options = padding, None, 2.0, bool(feature.by_freq), feature.gradient == SPARSE
    if indices is None:
        every = torch.arange(table.shape[0], device=table.device)
        return (queries @ pytorch.embedding(every, table, *options).to(wide).T).to(dtype)

    counts = indices >= 0 if feature.translated else None
    if bags is None:
        queries = queries[:, None]
    else:
        starts = _handback.with_guarded_bags(Lookups(indices, bags.long(), None, form, ())).bags
        assert starts is not None
        marks = starts.new_zeros(indices.shape[0] + 1).index_add(0, starts, torch.ones_like(starts))
        owners = marks[:-1].cumsum(0) - 1
        in_bag = (owners >= 0) & (owners < queries.shape[0])
        counts = in_bag if counts is None else counts & in_bag
        queries = pytorch.pad(queries, (0, 0, 0, 1))[owners]
    if counts is None:
        rows = pytorch.embedding(indices.long(), table, *options)
    else:
        spare = table.shape[0] if feature.by_freq else 0  # so that no row counts these lookups
        table = pytorch.pad(table, (0, 0, 0, 1)) if feature.by_freq else table
        rows = pytorch.embedding(indices.long().where(counts, spare), table, *options)
        rows, queries = (each.where(counts[..., None], 0) for each in (rows, queries))
    return (rows.to(wide) * queries).sum(-1).to(dtype)
