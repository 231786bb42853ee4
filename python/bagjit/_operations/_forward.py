"""Calls that pool any number of tables, and `max_norm`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bagjit._extension._ops import ops
from bagjit._operations._gradient_kinds import is_exporting, plan_routes
from bagjit._operations._lookups import MAX, NO_PADDING, UNPACKED, Lookups, codes_of
from bagjit._pytorch._arguments import BadIndexError


def pool(
    tables: Sequence[Tensor],
    lookups: Lookups,
    dtype: torch.dtype,
    keep_winners: bool | None = None,
    *,
    sparse: Sequence[bool] = (),
    by_freq: bool = False,
    packing: Sequence[int] = (),
    companions: Sequence[Tensor | None] = (),
) -> tuple[Tensor, Tensor]:
    """The output, which has gradients, and max's winners: by default, only if backward needs them.

    `packing` holds each table's code (UNPACKED for a float table) and width, and `companions` its
    row map and its layout.
    """
    if keep_winners is None:
        keep_winners = torch.is_grad_enabled() or is_exporting()
        keep_winners &= any(feature.pooling == MAX for feature in lookups.features)
    inputs, routes, anchor = plan_routes(tables, sparse or [False] * len(tables))
    if not packing and torch.compiler.is_compiling():  # AOTInductor passes an empty list as None
        packing, companions = [UNPACKED, 0] * len(tables), [None, None] * len(tables)
    try:
        output, winners = ops.pool.default(
            inputs,
            *lookups[:4],
            codes_of(lookups.features),
            list(packing),
            list(companions),
            dtype,
            keep_winners,
            routes,
            by_freq,
            anchor,
        )
    except IndexError as error:
        raise BadIndexError(*error.args) from None
    return output, winners


def check_lookups(rows: Sequence[int], lookups: Lookups) -> Tensor:
    """Raises what `pool` would over tables of these rows. The stand-ins take no memory.

    Returns zeros, for `after_checks`.
    """
    zero = torch.zeros(1, 1, dtype=torch.float32, device="cpu")
    features = tuple(
        f._replace(width=1, padding_idx=min(f.padding_idx, NO_PADDING)) for f in lookups.features
    )
    narrow = lookups._replace(sample_weights=None, features=features)
    stand_ins = [zero.expand(count, 1) for count in rows]
    return pool(stand_ins, narrow, torch.float32, keep_winners=False)[0]


def after_checks(integers: Tensor, checks: Sequence[Tensor]) -> Tensor:
    """The same integers. A compiler drops a check that nothing uses, so here they wait for each."""
    if torch.compiler.is_compiling():
        for zeros in checks:
            integers = integers + zeros.sum().to(integers.dtype)
    return integers


def renorm(
    table: Tensor, indices: Tensor, bags: Tensor | None, form: int, max_norm: float, p: float
) -> None:
    """Shrinks, in place, the rows that are looked up and whose p-norm is above `max_norm`."""
    try:
        ops.renorm_.default(table.detach(), indices, bags, form, max_norm, p)
    except IndexError as error:
        raise BadIndexError(*error.args) from None
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(table)
