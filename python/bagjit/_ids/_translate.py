"""Turns the raw ids of a call into rows, and admits the new ones."""

import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bagjit import _C
from bagjit._extension._ops import ops
from bagjit._gradients._data_parallel import is_being_averaged
from bagjit._ids._maps import Hashing, IdMap, as_ids, as_int64, hash_settings, keys_of
from bagjit._operations._forward import renorm
from bagjit._operations._gradient_kinds import is_exporting
from bagjit._operations._lookups import Form, Lookups
from bagjit._pytorch._arguments import BadIndexError
from bagjit._pytorch._captured import is_capturing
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
# The tables that have admitted ids, each with the identities of its map and its weight at the time.
_admitting = weakref.WeakKeyDictionary[Any, tuple[int, int]]()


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


@never_compiled
def _mapped(
    tables: Sequence[Any], limits: Sequence[int], lookups: Lookups, trains: bool, only_checks: bool
) -> Tensor:
    checked: list[int | None] = []
    users: dict[tuple[IdMap, int | None, bool], tuple[Any, list[int]]] = {}
    for number, feature in enumerate(lookups.features):
        table = tables[feature.table]
        if isinstance(keys := keys_of(table), IdMap):
            padding = table.padding_idx
            padding = None if padding is None else as_int64(padding, "padding_idx")
            users.setdefault((keys, padding, _admits(table)), (table, []))[1].append(number)
            checked.append(None)
        else:
            checked.append(_ANY_INDEX if keys else limits[feature.table])

    requests = []
    for (keys, padding, admits), (table, numbers) in users.items():
        keys._settle(table.weight)
        weight = table.weight if admits else None
        requests.append((keys._handle, padding, tuple(numbers), weight, keys.seed, keys.init_std))
    ids, bags, _, form, _ = lookups
    try:
        rows, started = _C.translate(ids, bags, form, tuple(checked), tuple(requests), only_checks)
    except IndexError as error:
        raise BadIndexError(*error.args) from None
    except RuntimeError as error:
        if "from its earlier calls" not in str(error) or ", 0 of them" in str(error):
            raise
        advice = "If no update will follow those calls, call the table's id_map.end_step()"
        raise RuntimeError(f"{error}. {advice}") from None
    if only_checks:
        return rows

    if any(_max_norm_of(table) is not None for table in tables):
        _renorm(tables, lookups._replace(indices=rows))
    for ((keys, _, admits), (table, _)), own in zip(users.items(), started, strict=True):
        if admits:
            keys._note_admission(table.weight, own, trains)
    return rows


def _admits(table: Any) -> bool:
    """A forward inside backward repeats an earlier one, as activation checkpointing does."""
    if not table.training or not table.weight.requires_grad or current_backward_pass() >= 0:
        return False
    wrapper = running_data_parallel()
    if wrapper is not None and wrapper.process_group.size() > 1 and is_being_averaged(table.weight):
        raise RuntimeError(
            "under DistributedDataParallel each rank would give an id another row: shard the table "
            "with bagjit.distributed, or build it with hashed=True"
        )
    pair = id(table.id_map), id(_stored_weight(table))
    if _admitting.get(table) != pair:
        _require_own_rows(table)
        _admitting[table] = pair
    return True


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
        warnings.warn(
            "a dynamic table's weight is in shared memory, but each process has its own id map: "
            "for several to use the table while it trains, build it with hashed=True",
            stacklevel=1,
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
            if isinstance(keys, IdMap) and keys._step_version is not None:
                keys._step_version = version_of(table.weight)  # this was no update
