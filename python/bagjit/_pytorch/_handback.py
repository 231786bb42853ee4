"""Decides which calls go back to PyTorch, and makes them."""

import functools
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional as pytorch

from bagjit._C import require_values
from bagjit._plan import (
    ABSENT,
    MAX_WIDTH,
    MODES,
    NO_PADDING,
    NO_POOLING,
    SPARSE,
    SUM,
    UNPACKED,
    Block,
    Form,
    Lookups,
    Scored,
    calls_in,
    choices_in,
    lookups_in,
)
from bagjit._pytorch._captured import in_onnx_export
from bagjit._pytorch._torch_private import (
    FakeTensor,
    is_batched,
    is_tracing,
    is_transformed,
    tell_compiler,
)

FP32_OR_LESS = frozenset((torch.float32, torch.bfloat16, torch.float16))
FLOATS = FP32_OR_LESS | {torch.float64}
_PLAIN = (Tensor, type(None), torch.nn.Parameter)
_PLAIN_WHILE_COMPILING = (*_PLAIN, FakeTensor)


def _plain_types() -> tuple[type, ...]:
    """The types of argument that we take: none, under a transform with no rule for our kernels."""
    if is_transformed():
        return ()
    if is_compiling():
        return () if in_onnx_export() else _PLAIN_WHILE_COMPILING
    return () if is_tracing() else _PLAIN


def can_run(*tensors: Tensor | None) -> bool:
    plain = _plain_types()
    if plain is _PLAIN:
        require_values(*tensors)
    for t in tensors:
        if t is not None and (type(t) not in plain or not t.is_cpu or t.is_nested):
            return False
    return True


def is_table(weight: Tensor, error: type[Exception]) -> bool:
    """Whether the kernels take a table of this type and width."""
    if weight.ndim != 2:
        raise error(f"weight has {weight.ndim} dimensions: must have 2")
    return weight.dtype in FLOATS and weight.shape[1] <= MAX_WIDTH


def own_bags(
    input: Tensor, offsets: Tensor | None, weights: Tensor | None, include_last_offset: bool
) -> tuple[Tensor, Tensor | None]:
    """The indices and weights that are in a bag. PyTorch pools others, and takes bad offsets."""
    if offsets is None or type(offsets) is not Tensor or is_compiling():
        return input, weights
    if not offsets.is_cpu or input.is_nested or (input.ndim, offsets.ndim) != (1, 1):
        return input, weights
    try:
        in_order, end = _are_in_order(offsets, len(input)).item(), offsets[-1:].sum().item()
    except RuntimeError:  # `vmap` shows no values
        return input, weights
    if not in_order:
        raise RuntimeError(
            f"offsets: must start at 0, never decrease, and end within the {len(input)} indices"
        )
    if len(offsets) and not include_last_offset:
        return input, weights
    if weights is not None and weights.shape == input.shape:
        weights = weights[: int(end)]
    return input[: int(end)], weights


def with_guarded_bags(lookups: Lookups) -> Lookups:
    """Bad offsets then index out of range, which is the one error that every capture keeps."""
    offsets = lookups.bags
    if offsets is None:
        return lookups
    if lookups.form == Form.LENGTHS:
        offsets = pytorch.pad(offsets.cumsum(0), (1, 0))
    is_bad = ~_are_in_order(offsets, lookups.indices.shape[0])
    zero = offsets.new_zeros(1).index_select(0, is_bad.long().reshape(1))
    return lookups._replace(bags=offsets + zero, form=Form.OFFSETS)


def _are_in_order(offsets: Tensor, count: int | Tensor) -> Tensor:
    """Whether they start at 0, never decrease, and end within `count` indices."""
    offsets = offsets.long()  # a narrow type would wrap the count
    faults = (offsets[:1] != 0).sum() + (offsets[1:] < offsets[:-1]).sum() + (offsets > count).sum()
    return faults == 0


_is_given = functools.partial(operator.is_not, None)


def can_run_backward(*grads: Tensor | None) -> bool:
    """Our gradients cannot be differentiated again, nor batched."""
    is_any_batched = True in map(is_batched, filter(_is_given, grads))
    return not (is_any_batched or torch.is_grad_enabled() or is_transformed())


def gradients(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor | None],
    needed: Sequence[bool],
    grad_output: Tensor,
) -> list[Tensor | None]:
    """Runs `function(*inputs)`, which is PyTorch's form of a call, and then its backward."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep apart two uses of one tensor, and keep its hooks from running twice.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        output = function(*aliases).to(grad_output.dtype)
    wanted = [alias for alias, need in zip(aliases, needed, strict=True) if need]
    found = iter(
        torch.autograd.grad(
            output,
            wanted,  # type: ignore[arg-type]
            grad_output,
            create_graph=create_graph,
            allow_unused=True,
        )
    )
    return [next(found) if need else None for need in needed]


def lookup_gradients(
    plans: str,
    tensors: Sequence[Tensor | None],
    grads: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor | None]:
    """What `_operations._backward.gradients` gives, from PyTorch's operators."""
    sums: list[Tensor | None] = [None] * len(needed)
    for plan, first, first_grad in calls_in(plans):
        own, wanted = (each[first : first + plan.tensors] for each in (tensors, needed))
        for block, grad in zip(plan.blocks, grads[first_grad:], strict=False):
            used = {
                at for feature, its in block.pairs() for at in (feature.table, its.sample_weights)
            }
            needs = [bool(need) and at in used for at, need in enumerate(wanted)]
            if grad is None or not any(needs):
                continue
            _require_pytorchs_form(block, needs)
            found = gradients(functools.partial(_pool, block), own, needs, grad)  # type: ignore[arg-type]
            for at, term in enumerate(found, first):
                if term is not None:
                    sums[at] = term if (earlier := sums[at]) is None else earlier + term
    return sums


def _require_pytorchs_form(block: Block, needed: Sequence[bool]) -> None:
    for feature, (*_, weights, _) in block.pairs():
        if feature.number != ABSENT:
            raise NotImplementedError(
                "the gradients of fused lookups can be neither differentiated nor batched: "
                "use the program without bagjit.fuse_lookups"
            )
        if feature.code != UNPACKED and weights != ABSENT and needed[weights]:
            raise NotImplementedError(
                "the gradient of per_sample_weights over a quantized table can be neither "
                "differentiated nor batched"
            )


def _pool(block: Block, *tensors: Tensor) -> Tensor:
    apart = [own for lookups in lookups_in(block, tensors) for own in features_apart(lookups)]
    outputs = [_pool_feature(tensors[own.features[0].table], own) for own in apart]
    if block.choices:
        pairs = zip(outputs, choices_in(block, tensors), strict=True)
        outputs = [own if at is None else own.index_select(0, at.long()) for own, at in pairs]
        samples = next((len(own) for own in outputs if len(own) != 1), 1)
        outputs = [own.expand(samples, -1) for own in outputs]
    return torch.cat(outputs, dim=-1)


def _pool_feature(table: Tensor, lookups: Lookups) -> Tensor:
    indices, bags, sample_weights, form, (feature,) = lookups
    padding_idx = None if feature.padding_idx == NO_PADDING else feature.padding_idx
    sparse, by_freq = feature.gradient == SPARSE, bool(feature.by_freq)
    if feature.code != UNPACKED:  # no gradient depends on its rows
        table, indices = torch.zeros(1, feature.width, device="cpu"), torch.zeros_like(indices)
        padding_idx = None
    elif feature.translated:  # -1 for no row and -2 for padding become two rows of zeros
        padding_idx, sparse = len(table) + 1, False
        indices = indices.where(indices >= 0, len(table) - 1 - indices)
        table = pytorch.pad(table, (0, 0, 0, 2))
    indices, bags = indices.long(), None if bags is None else bags.long()
    if feature.pooling == NO_POOLING:
        return pytorch.embedding(indices, table, padding_idx, None, 2.0, by_freq, sparse)
    if feature.reads_padding and feature.padding_idx != NO_PADDING:
        table = pytorch.embedding(indices.reshape(-1), table, padding_idx, sparse=sparse)
        indices = torch.arange(len(table), device="cpu").view(indices.shape)
        padding_idx, sparse = None, False
    if sample_weights is not None:
        sample_weights = sample_weights.to(table.dtype) if feature.pooling == SUM else None
    return pytorch.embedding_bag(
        indices,
        table,
        bags,
        scale_grad_by_freq=by_freq,
        mode=MODES[feature.pooling],
        sparse=sparse,
        per_sample_weights=sample_weights,
        include_last_offset=form == Form.OFFSETS,
        padding_idx=padding_idx,
    )


def dot_in_pytorch(scored: Scored, table: Tensor, queries: Tensor) -> Tensor:
    """`dot` on a float table from PyTorch's operators, which copy the rows."""
    indices, bags, form, feature = scored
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
        starts = with_guarded_bags(Lookups(indices, bags.long(), None, form, ())).bags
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


def features_apart(lookups: Lookups) -> list[Lookups]:
    """Sizes and bounds stay tensors or symbols, so a captured graph holds none of its example's."""
    indices, offsets, weights, form, features = lookups
    if form == Form.STARTS or (offsets is None and len(features) == 1):
        return [lookups]
    if offsets is None:
        shape = len(features), len(indices) // len(features), indices.shape[1]
        parts = [None] * len(features) if weights is None else weights.reshape(shape)
        triples = zip(indices.reshape(shape), parts, features, strict=True)
        return [Lookups(own, None, part, form, (feature,)) for own, part, feature in triples]
    if form == Form.LENGTHS:
        offsets = pytorch.pad(offsets.cumsum(0), (1, 0))
    bags = offsets[1:].reshape(len(features), -1).shape[1]
    apart = []
    for position, feature in enumerate(features):
        own = offsets[position * bags : (position + 1) * bags + 1]
        span = slice(own[0], own[-1])
        own_indices, own_weights = indices[span], None if weights is None else weights[span]
        if own_weights is not None and is_compiling():  # each slice gets a symbol of its own
            tell_compiler(own_weights.shape[0] == own_indices.shape[0])
        apart.append(Lookups(own_indices, own - own[0], own_weights, Form.OFFSETS, (feature,)))
    return apart
