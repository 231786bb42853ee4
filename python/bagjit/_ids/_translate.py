"""Turns the raw ids of a call into rows, and admits the new ones."""

import contextlib
import functools
import itertools
import os
import weakref
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import torch
from torch import Tensor

from bagjit import _C
from bagjit._extension._ops import ops
from bagjit._ids import _recompute
from bagjit._ids._admission import MapUse, Started
from bagjit._ids._data_parallel import require_same_map
from bagjit._ids._gradients import row_changes
from bagjit._ids._lock import changing
from bagjit._ids._maps import Hashing, IdMap, Keys, as_ids, as_int64, hash_settings, keys_of
from bagjit._ids._strays import require_no_strays_in_original
from bagjit._operations._checks import renorm
from bagjit._operations._tickets import is_exporting
from bagjit._plan import Form, Lookups
from bagjit._pytorch._arguments import BadIndexError
from bagjit._pytorch._captured import is_capturing
from bagjit._pytorch._checkpointing import is_reentrant, open_regions
from bagjit._pytorch._handback import FLOATS, can_run, features_apart
from bagjit._pytorch._packed_rows import table_of
from bagjit._pytorch._torch_private import (
    current_backward_pass,
    has_dispatch_mode,
    has_function_mode,
    never_compiled,
    running_data_parallel,
)

if TYPE_CHECKING:
    from bagjit.distributed._table import TableShard
    from bagjit.nn._dynamic import DynamicTable
    from bagjit.nn._members import Member

Table: TypeAlias = "Member | DynamicTable | TableShard"
NO_CAPTURE = (
    "a table keyed by raw ids cannot be scripted, traced or exported to ONNX: "
    "serve it with bagjit.serving"
)
_ANY_INDEX = -1
# The tables that have admitted ids, each with the identities of its map and its weight at the time.
_admitting = weakref.WeakKeyDictionary[Table, tuple[int, int]]()


class _Call(NamedTuple):
    uses: Collection[MapUse]
    checked: tuple[int | None, ...]  # by feature, as `_C.translate` takes its limits
    lookups: Lookups
    only_checks: bool


def require_eager_or_compiled(input: object) -> None:
    if is_capturing(input):
        raise NotImplementedError(NO_CAPTURE)


def translated(
    tables: Sequence[Table],
    limits: Sequence[int],
    lookups: Lookups,
    trains: bool | None = None,
    only_checks: bool = False,
) -> Lookups:
    """The same lookups with rows in place of ids. It also applies those tables' `max_norm`.

    `limits` has each table's count of rows. `trains` is whether a backward pass may follow, if the
    grad mode does not tell. After an error no table has changed.
    """
    ids, bags, weights, form, features = lookups
    require_eager_or_compiled(ids)
    matrices, keys = list(map(table_of, tables)), list(map(keys_of, tables))
    if not can_run(ids, bags, weights, *matrices):
        raise NotImplementedError(
            "a table keyed by raw ids takes plain tensors on the CPU, outside torch.func"
        )
    if weights is not None and weights.dtype not in FLOATS:
        raise RuntimeError(f"per_sample_weights has type {weights.dtype}: must be a float type")
    ids, bags = as_ids(ids), None if bags is None else as_ids(bags)
    kinds = [type(keys[feature.table]) for feature in features]
    if Hashing in kinds:
        settings = []
        for (at, *_), kind in zip(features, kinds, strict=True):
            rows = limits[at] if kind is Hashing else 0
            settings += hash_settings(rows, tables[at].padding_idx if rows else None)
        ids = ops.hash_ids.default(ids, bags, form, settings)
    lookups = Lookups(ids, bags, weights, form, features)
    if IdMap in kinds and is_exporting():
        raise NotImplementedError(
            "no exported graph can hold an id map: serve the table with bagjit.serving, or build "
            "it with hashed=True"
        )
    if IdMap in kinds or any(_max_norm_of(table) is not None for table in tables):
        trains = torch.is_grad_enabled() if trains is None else trains
        mapped = _mapped(tables, matrices, keys, limits, lookups, trains, only_checks)
        return Lookups(mapped, bags, weights, form, features)
    return lookups


def _max_norm_of(table: Table) -> float | None:
    return table.__dict__.get("max_norm") if keys_of(table) else None


@never_compiled
def _mapped(
    tables: Sequence[Table],
    matrices: Sequence[Tensor],
    all_keys: Sequence[Keys | None],
    limits: Sequence[int],
    lookups: Lookups,
    trains: bool,
    only_checks: bool,
) -> Tensor:
    if (has_dispatch_mode() or has_function_mode()) and IdMap in map(type, all_keys):
        from torch.fx.experimental.proxy_tensor import get_proxy_mode  # slow to import

        if get_proxy_mode() is not None:  # `make_fx` would keep this call's rows for ever
            raise NotImplementedError(NO_CAPTURE)
    checked: list[int | None] = []
    by_way: dict[tuple[IdMap, int | None, bool], MapUse] = {}
    wrapper = running_data_parallel()
    learns = repeats = has_norms = False
    for number, feature in enumerate(lookups.features):
        table, keys = tables[feature.table], all_keys[feature.table]
        has_norms = has_norms or table.__dict__.get("max_norm") is not None
        if not isinstance(keys, IdMap):
            checked.append(_ANY_INDEX if keys else limits[feature.table])
            continue
        checked.append(None)
        weight, padding = matrices[feature.table], table.padding_idx
        padding = None if padding is None else as_int64(padding, "padding_idx")
        admits = table.training and weight.requires_grad
        if not (admits or "weight" in table._parameters or "weight" in table._buffers):
            require_no_strays_in_original(table)
        if wrapper is not None:
            require_same_map(wrapper, table, admits)
        if admits:
            if keys._has_default_row:
                raise RuntimeError("a table with a default row takes no new ids: call its eval()")
            _require_may_admit(table, keys)
            if not learns:
                learns, repeats = True, current_backward_pass() >= 0  # as checkpointing does
            admits = not repeats
        if use := by_way.get(way := (keys, padding, admits)):
            use.features += (number,)
        else:
            by_way[way] = MapUse(keys, weight, padding, admits, (number,))

    call = _Call(by_way.values(), tuple(checked), lookups, only_checks)
    if learns:
        if has_norms:
            _require_norm_settings(tables)
        rows = _learning(call, trains, repeats)
    else:
        rows = _translate(call, trains)
    if has_norms and not only_checks and any(_max_norm_of(table) is not None for table in tables):
        _renorm(tables, lookups._replace(indices=rows))
    return rows


def _require_norm_settings(tables: Sequence[Table]) -> None:
    """`renorm` would refuse bad ones only after the ids had been admitted."""
    for table in tables:
        max_norm = table.__dict__.get("max_norm")
        if max_norm is not None and not (max_norm >= 0 and table.norm_type > 0):
            row, no_lookups = torch.zeros(1, 1, device="cpu"), torch.zeros(0, device="cpu").long()
            renorm(row, no_lookups, None, Form.FIXED, max_norm, table.norm_type)


def _learning(call: _Call, trains: bool, repeats: bool) -> Tensor:
    """`_translate` where a table is in training."""
    uses, _, lookups, only_checks = call
    regions = open_regions()
    trains = trains or any(map(is_reentrant, regions))
    maps = tuple(id(use.keys) for use in uses) if repeats or regions else ()
    changes = sum(row_changes[id(use.weight)] for use in uses) if maps else 0
    rows = None
    if repeats and not only_checks:
        rows = _recompute.rows_of_first_run(maps, lookups.indices, changes)
        if rows is None and trains:
            raise RuntimeError(
                "a dynamic table in training mode was called in a backward pass, and cannot tell "
                "which call this repeats: use torch.utils.checkpoint, or call the table before it"
            )
    if rows is None:
        with changing:
            try:
                rows = _translate(call, trains)
            except _C.TooLarge:
                if not _have_ids_in_step(uses):
                    raise
                rows = _with_fewer_rows_in_step(call)
    if regions and not only_checks:
        _recompute.remember(regions, maps, lookups.indices, rows, changes)
    return rows


def _translate(call: _Call, trains: bool) -> Tensor:
    uses, checked, (ids, bags, _, form, _), only_checks = call
    given = ids, bags, form, checked, tuple([use.request(trains) for use in uses]), only_checks
    results: list[tuple[Tensor, list[int], list[Started | None]]] = []
    try:
        # Python would raise a pending Ctrl-C between the call and an assignment of its result.
        results += itertools.starmap(_C.translate, (given,))
        _note_call(uses, *results[0], trains)
    except IndexError as error:
        raise BadIndexError(*error.args) from None
    except (KeyboardInterrupt, SystemExit):
        if results:
            _note_call(uses, *results[0], trains)
        raise
    return results[0][0]


def _note_call(
    uses: Collection[MapUse],
    rows: Tensor,
    bounds: list[int],
    started: list[Started | None],
    trains: bool,
) -> None:
    for use, own in zip(uses, started, strict=False):  # a call that only checks lists none
        if use.keys._has_default_row:
            for f in use.features:
                part = rows.view(-1)[bounds[f] : bounds[f + 1]]
                part.masked_fill_(part == -1, use.keys.capacity - 1)
        if trains or use.admits:
            use.note_call(rows, bounds, own, trains)


def _with_fewer_rows_in_step(call: _Call) -> Tensor:
    """Earlier calls may have had no update to end their step, as when GradScaler skips it."""
    uses, _, _, only_checks = call
    with contextlib.ExitStack() as undo:
        for use in uses:
            if use.admits:
                undo.callback(use.keys._tracker.release_unneeded(use.weight))
        try:
            rows = _translate(call, True)
        except _C.TooLarge as error:
            advice = ". If no update will follow those calls, call the table's id_map.end_step()"
            raise _C.TooLarge(f"{error}{advice if _have_ids_in_step(uses) else ''}") from None
        if not only_checks:
            undo.pop_all()
    return rows


def _have_ids_in_step(uses: Collection[MapUse]) -> bool:
    states = (use.keys._tracker.state for use in uses if use.admits)
    every_row = torch.tensor(True, device="cpu")
    return any(not own.steps_without(every_row).equal(own.last_steps()) for own in states)


def _require_may_admit(table: Table, keys: IdMap) -> None:
    identity = id(keys), id(_stored_weight(table))
    if _admitting.get(table) != identity:
        _require_own_rows(table)
        _admitting[table] = identity
        keys._tracker.tables.add(table)  # a parametrized table's copy has not done so
        _check_again_after_fork()


@functools.cache
def _check_again_after_fork() -> None:
    """The weight may have moved to shared memory since."""
    os.register_at_fork(after_in_child=_admitting.clear)


def _require_own_rows(table: Table) -> None:
    """Admitting an id writes a row, which only this map may give away."""
    weight = _stored_weight(table)
    if weight is None or not weight.is_leaf:
        raise RuntimeError(
            "a parametrized, pruned or computed weight cannot start the row of a new id: call the "
            "table's eval(), or build it with hashed=True"
        )
    for reference in _admitting.keyrefs():
        other = reference()
        if other is None:
            continue
        if (keys_of(other) is table.id_map) != (_stored_weight(other) is weight):
            raise RuntimeError("two dynamic tables must share both weight and id_map, or neither")
    if weight.is_shared():
        raise RuntimeError(
            "a dynamic table's weight is in shared memory, but each process has its own id map: "
            "for several to use the table while it trains, build it with hashed=True"
        )


def _stored_weight(table: Table) -> Tensor | None:
    return table._parameters.get("weight")


def _renorm(tables: Sequence[Table], lookups: Lookups) -> None:
    for own, *_, (feature,) in features_apart(lookups):
        table = tables[feature.table]
        if (max_norm := _max_norm_of(table)) is not None:
            renorm(table.weight, own[own >= 0], None, Form.FIXED, max_norm, table.norm_type)
            keys = keys_of(table)
            if not isinstance(keys, IdMap):
                continue
            keys._tracker.watch.note(table.weight, keys._tracker.state)
            keys._tracker.training.note_renorm(table.weight)
