"""Scores: each looked-up row times its bag's query. Reads the arguments, and makes the plan."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bagjit._operations._pool import run
from bagjit._operations._tickets import with_tickets
from bagjit._plan import Block, Feature, Form, Plan, Scored, append, encode, input_at
from bagjit._pytorch._arguments import form_of, require_tensor, unnest
from bagjit._pytorch._torch_private import NestedTensor, known_lengths

# Takes the indices, the bags, their form and a matrix of queries.
Score = Callable[[Tensor | None, Tensor | None, int, Tensor], Tensor]


def dot(tables: Sequence[Tensor], scored: Scored, queries: Tensor) -> Tensor:
    """`queries` is a matrix. The scores have the shape of the indices, or a row for each query."""
    features: tuple[Feature, ...] = (scored.feature,)
    if torch.compiler.is_compiling():
        tables, features = with_tickets(tables, features)
    tensors = list(tables)
    indices, bags, last = (append(tensors, each) for each in (*scored[:2], queries))
    own = input_at(last if scored.indices is None else indices, bags, last, scored.form)
    plan = Plan(len(tensors), len(tables), (Block(None, features, (own,)),), scores=True)
    return run(encode(plan), tensors)[0]


def over_queries(
    score: Score,
    width: int,
    input: Tensor | None,
    query: Tensor,
    offsets: Tensor | None,
    include_last_offset: bool,
) -> Tensor:
    """Checks every shape, and then calls `score` with the queries as one matrix."""
    require_tensor("input", input, True)
    require_tensor("query", query)
    require_tensor("offsets", offsets, True)
    if not query.is_floating_point():
        raise TypeError(f"query has type {query.dtype}: must be a float type")
    if query.ndim == 0 or query.shape[-1] != width:
        raise ValueError(f"query has shape {list(query.shape)}: must end in {width}, as rows do")
    if offsets is not None and (input is None or input.is_nested):
        raise ValueError("offsets must be None when input is None or nested")
    if input is not None and type(input) is NestedTensor:
        jagged: Any = input.contiguous()
        input, offsets, _ = unnest(jagged, None)
        values = over_queries(score, width, input, query, offsets, True)
        return torch.nested.nested_tensor_from_jagged(values, offsets, **known_lengths(jagged))

    if input is not None and offsets is not None:
        form = form_of(input, offsets, include_last_offset)
        bags = offsets.shape[0] - int(include_last_offset)
        if query.ndim != 2 or query.shape[0] != bags:
            raise ValueError(
                f"query has shape {list(query.shape)}: must have a row for each of the {bags} "
                f"bags, with include_last_offset={include_last_offset}"
            )
        return score(input, offsets, form, query)

    if input is not None and (input.ndim == 0 or input.shape[:-1] != query.shape[:-1]):
        raise ValueError(
            f"input has shape {list(input.shape)} and query {list(query.shape)}: without offsets "
            "they must be [..., K] and [..., D], for K indices a query"
        )
    if query.ndim == 2:
        return score(input, None, Form.FIXED, query)
    scores = score(None if input is None else _as_rows(input), None, Form.FIXED, _as_rows(query))
    return scores.reshape(*query.shape[:-1], scores.shape[1])


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor[None] if tensor.ndim == 1 else tensor.flatten(0, -2)
