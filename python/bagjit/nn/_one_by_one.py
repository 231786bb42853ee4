"""Pools a collection's features one at a time, where one call cannot stand for its tables.

Whatever the kernels cannot run then reaches PyTorch as a lone table's call does, in `functional`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bagjit import functional
from bagjit._ids._maps import IdMap, keys_of
from bagjit._ids._translate import translated
from bagjit._operations._checks import after_checks, check_bags, check_lookups
from bagjit._plan import SUM, Feature, Form, Lookups
from bagjit._pytorch._handback import can_run, features_apart, with_guarded_bags
from bagjit._pytorch._packed_rows import table_of
from bagjit._pytorch._torch_private import forward_pre_hooks
from bagjit.nn._layouts import Flat, Given, lookups_of
from bagjit.nn._members import (
    Member,
    has_bags,
    members_of,
    pool_members,
    rows_of,
    takes_last_offset,
)
from bagjit.nn._plain import are_plain, has_own_forward


def one_by_one(
    modules: list[Member], features: tuple[Feature, ...], flat: Flat, dtype: torch.dtype
) -> Tensor:
    """Calls each table that has more to run than its sums, or all if the kernels cannot run."""
    on_kernels = can_run(*flat[:4])
    # A table's own forward may take indices beyond its rows, and hash them.
    rows = [rows_of(module) if are_plain([module]) else None for module in modules]
    calls = _split(tuple(flat), [tuple(own) for own in features], rows)
    if on_kernels and any(isinstance(keys_of(module), IdMap) for module in modules):
        _require_room(modules, lookups_of(flat, features))
    outputs = []
    for position, feature in enumerate(features):
        module, call = modules[feature.table], calls[position]
        weights = call[2] if flat.weights is not None and feature.pooling == SUM else None
        if on_kernels and (known := members_of([module])) and can_run(*known[1]):
            own = Lookups(call[0], call[1], weights, Form.OFFSETS, known[0].features)
            outputs.append(pool_members([module], *known, own, dtype))
            continue
        arguments = [call[0]]
        if is_bag := has_bags(module):
            arguments.append(call[1] if takes_last_offset(module) else call[1][:-1])
            if weights is not None:
                arguments.append(_sample_weights_for(table_of(module), weights))
        with _OurFunction():
            output = module(*arguments)
        outputs.append(output if is_bag else _summed(output, call[1], weights))
    return torch.cat(outputs if flat.choices is None else _chosen(outputs, flat.choices), dim=1)


class _OurFunction(TorchFunctionMode):
    """Runs PyTorch's tables as ours, so that a hook or a tracer changes no sum and no step."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.nn.functional.embedding_bag:
            func = functional.embedding_bag
        elif func is torch.nn.functional.embedding:
            func = functional.embedding
        return func(*args, **(kwargs or {}))


def _require_room(modules: list[Member], lookups: Lookups) -> None:
    """So that no table admits ids before a later one refuses its own, where those are known."""
    if any(has_own_forward(module) or forward_pre_hooks(module) for module in modules):
        return
    if can_run(*map(table_of, modules)):
        translated(modules, [rows_of(module) for module in modules], lookups, only_checks=True)


# Each of the rest is one node of an fx graph, so that its branches see each call's arguments.


@torch.fx.wrap
def _chosen(outputs: list[Tensor], choices: Tensor | None) -> list[Tensor]:
    """Each feature's pooled bags are a table, in which each sample looks up one row."""
    if choices is None:
        return outputs
    return [functional.embedding(choices[f].long(), own) for f, own in enumerate(outputs)]


@torch.fx.wrap
def _summed(rows: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
    """The bags of what an Embedding returned."""
    return functional.embedding_bag(
        torch.arange(rows.shape[0], device=rows.device),
        rows,
        offsets.long(),
        mode="sum",
        per_sample_weights=_sample_weights_for(rows, weights),
        include_last_offset=True,
    )


@torch.fx.wrap
def _split(
    arrays: Given, features: Sequence[Sequence[int]], rows: Sequence[int | None]
) -> list[Any]:
    """Each feature's indices, B + 1 offsets and sample weights. `rows` bounds the indices."""
    flat = Flat(*arrays)
    lookups = lookups_of(flat, tuple(Feature(*own) for own in features))
    if not can_run(*lookups[:3]):
        return features_apart(with_guarded_bags(lookups))
    # Slices would hide bad offsets, and an early table's `max_norm` would act before a late error.
    checks = [check_bags(lookups, flat.choices)]
    apart = features_apart(lookups)
    for own in apart:
        (feature,) = own.features
        if (count := rows[feature.table]) is not None:
            checks.append(
                check_lookups([count], own._replace(features=(feature._replace(table=0),)))
            )
    return [own._replace(indices=after_checks(own.indices, checks)) for own in apart]


@torch.fx.wrap
def _sample_weights_for(table: Tensor, weights: Tensor | None) -> Tensor | None:
    """PyTorch's operators take the table's type only."""
    if weights is None or not table.is_floating_point() or can_run(table, weights):
        return weights
    return weights.to(table.dtype)
