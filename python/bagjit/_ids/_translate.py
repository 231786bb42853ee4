"""Turns the raw ids of a call into rows, and admits the new ones."""

import contextlib
import os
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bagjit import _C
from bagjit._extension._ops import ops
from bagjit._gradients._data_parallel import is_being_averaged
from bagjit._ids import _recompute
from bagjit._ids._maps import (
    Hashing,
    IdMap,
    as_ids,
    as_int64,
    changing,
    hash_settings,
    keys_of,
)
from bagjit._operations._forward import renorm
from bagjit._operations._gradient_kinds import is_exporting
from bagjit._operations._lookups import Form, Lookups
from bagjit._pytorch._arguments import BadIndexError
from bagjit._pytorch._captured import is_capturing
from bagjit._pytorch._checkpointing import is_reentrant, open_regions
from bagjit._pytorch._handback import FLOATS, can_run
from bagjit._pytorch._packed_rows import table_of
from bagjit._pytorch._torch_private import (
    current_backward_pass,
    never_compiled,
    running_data_parallel,
    version_of,
)

NO_CAPTURE = (
    "a table keyed by raw ids cannot be scripted, traced or exported to ONNX: "
    "serve it with bagjit.serving"
)
_ANY_INDEX = -1
# The tables that have admitted ids, each with its process and the identities of its map and weight.
_admitting = weakref.WeakKeyDictionary[Any, tuple[int, int, int]]()


def require_eager_or_compiled(input: object) -> None:
    if is_capturing(input):
        raise NotImplementedError(NO_CAPTURE)


def translated(
    tables: Sequence[Any],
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
    if not can_run(ids, bags, weights, *map(table_of, tables)):
        raise NotImplementedError(
            "a table keyed by raw ids takes plain tensors on the CPU, outside torch.func"
        )
    if weights is not None and weights.dtype not in FLOATS:
        raise RuntimeError(f"per_sample_weights has type {weights.dtype}: must be a float type")
    ids, bags = as_ids(ids), None if bags is None else as_ids(bags)
    kinds = [type(keys_of(tables[feature.table])) for feature in features]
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
        lookups = lookups._replace(indices=_mapped(tables, limits, lookups, trains, only_checks))
    return lookups


def _max_norm_of(table: Any) -> float | None:
    return table.__dict__.get("max_norm") if keys_of(table) else None


@dataclass(slots=True)
class _User:
    """The features of a call that go through one map in one way."""

    keys: IdMap
    weight: Tensor
    padding: int | None
    admits: bool
    features: tuple[int, ...]


@never_compiled
def _mapped(
    tables: Sequence[Any], limits: Sequence[int], lookups: Lookups, trains: bool, only_checks: bool
) -> Tensor:
    repeats = current_backward_pass() >= 0  # as activation checkpointing does
    checked: list[int | None] = []
    by_way: dict[tuple[IdMap, int | None, bool], _User] = {}
    learns = False
    for number, feature in enumerate(lookups.features):
        table = tables[feature.table]
        if not isinstance(keys := keys_of(table), IdMap):
            checked.append(_ANY_INDEX if keys else limits[feature.table])
            continue
        checked.append(None)
        weight, padding = table_of(table), table.padding_idx
        padding = None if padding is None else as_int64(padding, "padding_idx")
        if admits := table.training and weight.requires_grad:
            _require_may_admit(table, weight)
            learns, admits = True, not repeats
        if user := by_way.get((keys, padding, admits)):
            user.features += (number,)
        else:
            by_way[keys, padding, admits] = _User(keys, weight, padding, admits, (number,))

    users = by_way.values()
    if learns:
        _require_norm_settings(tables)
        rows = _learning(users, tuple(checked), lookups, trains, only_checks, repeats)
    else:
        rows = _translate(users, tuple(checked), lookups, trains, only_checks)
    if not only_checks and any(_max_norm_of(table) is not None for table in tables):
        _renorm(tables, lookups._replace(indices=rows))
    return rows


def _require_norm_settings(tables: Sequence[Any]) -> None:
    """`renorm` would refuse bad ones only after the ids had been admitted."""
    for table in tables:
        max_norm = table.__dict__.get("max_norm")
        if max_norm is not None and not (max_norm >= 0 and table.norm_type > 0):
            no_rows = torch.zeros(0, dtype=torch.int64, device="cpu")
            renorm(
                torch.zeros(1, 1, device="cpu"),
                no_rows,
                None,
                Form.FIXED,
                max_norm,
                table.norm_type,
            )


def _learning(
    users: Collection[_User],
    checked: tuple[int | None, ...],
    lookups: Lookups,
    trains: bool,
    only_checks: bool,
    repeats: bool,
) -> Tensor:
    """`_translate` where a table is in training."""
    regions = open_regions()
    trains = trains or any(map(is_reentrant, regions))
    maps = tuple(id(user.keys) for user in users) if repeats or regions else ()
    rows = None
    if repeats and not only_checks:
        rows = _recompute.rows_of_first_run(maps, lookups.indices)
        if rows is None and trains:
            raise RuntimeError(
                "a dynamic table in training mode was called in a backward pass, and cannot tell "
                "which call this repeats: use torch.utils.checkpoint, or call the table before it"
            )
    if rows is None:
        with changing:
            try:
                rows = _translate(users, checked, lookups, trains, only_checks)
            except RuntimeError as error:
                if not _has_earlier_ids(error):
                    raise
                rows = _with_fewer_rows_in_step(users, checked, lookups, only_checks)
    if regions and not only_checks:
        _recompute.remember(regions, maps, lookups.indices, rows)
    return rows


def _translate(
    users: Collection[_User],
    checked: tuple[int | None, ...],
    lookups: Lookups,
    trains: bool,
    only_checks: bool,
) -> Tensor:
    requests = []
    for user in users:
        handle = user.keys._settle(user.weight).handle
        admission = user.keys._admission(user.weight, trains) if user.admits else None
        requests.append((handle, user.padding, user.features, admission))
    ids, bags, _, form, _ = lookups
    try:
        rows, bounds, started = _C.translate(ids, bags, form, checked, tuple(requests), only_checks)
    except IndexError as error:
        raise BadIndexError(*error.args) from None
    for position, user in enumerate(() if only_checks else users):
        if user.admits:
            user.keys._note_admission(user.weight, started[position], trains)
        if trains and user.weight.requires_grad:
            spans = [slice(bounds[number], bounds[number + 1]) for number in user.features]
            user.keys._note_gradient(user.weight, rows, spans, user.admits)
    return rows


def _with_fewer_rows_in_step(
    users: Collection[_User], checked: tuple[int | None, ...], lookups: Lookups, only_checks: bool
) -> Tensor:
    """Earlier calls may have had no update to end their step, as when GradScaler skips it."""
    with contextlib.ExitStack() as undo:
        for user in users:
            if user.admits:
                undo.callback(user.keys._release_unneeded(user.weight))
        try:
            rows = _translate(users, checked, lookups, True, only_checks)
        except RuntimeError as error:
            advice = ". If no update will follow those calls, call the table's id_map.end_step()"
            raise RuntimeError(f"{error}{advice if _has_earlier_ids(error) else ''}") from None
        if not only_checks:
            undo.pop_all()
    return rows


def _has_earlier_ids(error: RuntimeError) -> bool:
    return "from its earlier calls" in str(error) and ", 0 of them" not in str(error)


def _require_may_admit(table: Any, weight: Tensor) -> None:
    wrapper = running_data_parallel()
    if wrapper is not None and wrapper.process_group.size() > 1 and is_being_averaged(weight):
        raise RuntimeError(
            "under DistributedDataParallel each rank would give an id another row: shard the table "
            "with bagjit.distributed, or build it with hashed=True"
        )
    identity = os.getpid(), id(table.id_map), id(_stored_weight(table))
    if _admitting.get(table) != identity:
        _require_own_rows(table)
        _admitting[table] = identity


def _require_own_rows(table: Any) -> None:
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


def _stored_weight(table: Any) -> Tensor | None:
    weight: Tensor | None = table._parameters.get("weight")
    return weight


def _renorm(tables: Sequence[Any], lookups: Lookups) -> None:
    rows, bags, _, form, features = lookups
    apart: Sequence[Tensor] = [rows]
    if bags is not None and len(features) > 1:
        lengths = bags.diff() if form == Form.OFFSETS else bags
        counts = lengths.view(len(features), len(lengths) // len(features)).sum(1).tolist()
        apart = rows[: sum(counts)].split(counts)
    for feature, own in zip(features, apart, strict=True):
        table = tables[feature.table]
        if (max_norm := _max_norm_of(table)) is not None:
            renorm(table.weight, own[own >= 0], None, Form.FIXED, max_norm, table.norm_type)
            keys = keys_of(table)
            if isinstance(keys, IdMap) and keys._training.step_version is not None:
                keys._training.step_version = version_of(table.weight)  # this was no update
