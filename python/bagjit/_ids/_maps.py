"""The two kinds of `id_map` that a table keyed by raw ids has. Pickles name both classes."""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bagjit import _C
from bagjit._extension._ops import ops
from bagjit._ids import _optimizers
from bagjit._ids._torchrec_tools import refuse_rebuilding
from bagjit._operations._lookups import Form
from bagjit._pytorch._torch_private import version_of

# Where the saved state has the capacity and `admit_after`: see src/ids/id_state.cpp.
_SETTINGS = slice(1, 3)


class IdCounts(NamedTuple):
    hits: int
    misses: int
    admissions: int
    evictions: int


def as_int64(number: int, name: str) -> int:
    """An unsigned id stands for the signed one with the same bits."""
    number = operator.index(number)
    if not -(2**63) <= number < 2**64:
        raise ValueError(f"{name} = {number}: must fit in 64 bits")
    return number - 2**64 if number >= 2**63 else number


def as_ids(ids: Tensor) -> Tensor:
    if ids.dtype in (torch.int64, torch.int32):
        return ids
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise RuntimeError(f"ids and offsets must be integers, not {ids.dtype}")
    return ids.view(torch.int64) if ids.dtype == torch.uint64 else ids.long()


def hash_settings(rows: int, padding_id: int | None) -> list[int]:
    """One feature's part in `bagjit::hash_ids`."""
    return [rows, 0, 0] if padding_id is None else [rows, 1, as_int64(padding_id, "padding_idx")]


class Keys:
    """It is no module, so that casts and DistributedDataParallel leave it alone."""

    def __init__(self, capacity: int, seed: int | None, init_std: float) -> None:
        if isinstance(capacity, float):
            raise TypeError(f"capacity = {capacity}: must be an int")
        if capacity < 1:
            raise ValueError(f"capacity = {capacity}: must be at least 1")
        if not 0 <= init_std < math.inf:
            raise ValueError(f"init_std = {init_std}: must be finite and not negative")
        self.capacity = capacity
        self._has_given_seed = seed is not None
        self.seed = as_int64(
            int(torch.randint(2**62, (), device="cpu")) if seed is None else seed, "seed"
        )
        self.init_std = float(init_std)

    def find(self, ids: Tensor) -> Tensor:
        """The row of each id, or -1 for one that has none. It admits nothing."""
        raise NotImplementedError

    def _reset(self, weight: Tensor) -> None:
        raise NotImplementedError

    def _save(self, destination: dict[str, Any], prefix: str, weight: Tensor) -> None:
        pass

    def _read_saved(self, state: dict[str, Any], prefix: str, missing: list[str]) -> dict[str, Any]:
        """Takes its entries out of the state, and returns the attributes that they would set."""
        return {}


class Hashing(Keys):
    """Folds each id into the rows, by the hash of `bagjit.functional.hash_ids`."""

    def find(self, ids: Tensor) -> Tensor:
        settings = hash_settings(self.capacity, None)
        rows: Tensor = ops.hash_ids.default(as_ids(ids), None, Form.FIXED, settings)
        return rows

    def _reset(self, weight: Tensor) -> None:
        if weight.is_cpu:
            generator = torch.Generator().manual_seed(self.seed)
            weight.detach().normal_(std=self.init_std, generator=generator)

    def __repr__(self) -> str:
        return "hashed"


class IdMap(Keys):
    """Gives each id a row of its own. A step's ids keep their rows until the table is updated."""

    def __init__(
        self,
        capacity: int,
        seed: int | None = None,
        init_std: float = 1.0,
        admit_after: int = 1,
        counters: int | None = None,
    ) -> None:
        super().__init__(capacity, seed, init_std)
        if not 1 <= admit_after <= 255:
            raise ValueError(f"admit_after = {admit_after}: must be in [1, 255]")
        if counters is not None and (admit_after == 1 or counters < 1):
            raise ValueError(
                f"admission_counters = {counters}: must be at least 1, with admit_after above 1"
            )
        self.admit_after = admit_after
        self._counters = counters
        vars(self).update(_around(_C.new_id_map(capacity, admit_after, counters)))
        _optimizers.watch_steps()

    _handle: object
    _step_version: int | None  # the weight's, while a gradient may refer to this step's rows
    _started: list[Tensor]  # rows whose state an optimizer that is yet unknown may hold

    def find(self, ids: Tensor) -> Tensor:
        request = self._handle, None, (0,), None, 0, 0.0
        return _C.translate(as_ids(ids), None, Form.FIXED, (None,), (request,), False)[0]

    def ids(self) -> Tensor:
        """The id of each row in use. Those are the first rows."""
        return _C.id_map_ids(self._handle)

    def counts(self) -> IdCounts:
        return IdCounts(*_C.id_map_counts(self._handle))

    def end_step(self) -> None:
        """Lets the ids so far be evicted. An optimizer's step does so by itself."""
        _C.end_step(self._handle)
        self._step_version = None

    def _settle(self, weight: Tensor) -> None:
        if self._step_version is not None and self._step_version != version_of(weight):
            self.end_step()

    def _note_admission(self, weight: Tensor, started: Tensor | None, trains: bool) -> None:
        if started is not None:
            _optimizers.restart_known(weight, started)
            self._started.append(started)
            if len(self._started) > 64:
                self._started = [torch.cat(self._started).unique()]
        _optimizers.call_after_step(self, weight)
        if trains:
            self._step_version = version_of(weight)
        elif self._step_version is None:
            self.end_step()

    def _after_step(self) -> None:
        self._started = []
        if self._step_version is not None:
            self.end_step()

    def _reset(self, weight: Tensor) -> None:
        vars(self).update(_around(_C.new_id_map(self.capacity, self.admit_after, self._counters)))
        weight.detach().zero_()

    def _save(self, destination: dict[str, Any], prefix: str, weight: Tensor) -> None:
        self._settle(weight)
        destination[prefix + "id_map"] = _C.id_map_state(self._handle)
        destination[prefix + "id_seed"] = torch.tensor(self.seed, device="cpu")

    def _read_saved(self, state: dict[str, Any], prefix: str, missing: list[str]) -> dict[str, Any]:
        keys = prefix + "id_map", prefix + "id_seed"
        missing += [key for key in keys if key not in state]
        saved, seed = (state.pop(key, None) for key in keys)
        taken = {}
        if saved is not None:
            saved = saved.detach().cpu().as_subclass(Tensor)
            taken = _around(_C.load_id_map(saved))
            self._require_settings(saved, keys[0])
        if seed is not None and not self._has_given_seed:
            taken["seed"] = int(seed)
        return taken

    def _require_settings(self, saved: Tensor, key: str) -> None:
        capacity, admit_after = saved[_SETTINGS].tolist()
        for name, theirs in ("capacity", capacity), ("admit_after", admit_after):
            if theirs != (own := getattr(self, name)):
                raise RuntimeError(
                    f"{key} was saved with {name}={theirs}, but the module has {name}={own}"
                )
        if len(saved) != _C.id_map_state_size(self._handle):
            raise RuntimeError(f"{key} was saved with other admission_counters than the module's")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | _around(_C.id_map_state(self._handle))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state | _around(_C.load_id_map(state["_handle"].cpu())))
        _optimizers.watch_steps()

    def __repr__(self) -> str:
        return f"admit_after={self.admit_after}"


def _around(handle: object) -> dict[str, Any]:
    return {"_handle": handle, "_step_version": None, "_started": []}


def keys_of(module: Any) -> Keys | None:
    """A user's table may have an `id_map` of its own making."""
    keys = module.__dict__.get("id_map")
    return keys if isinstance(keys, Keys) else None


class SavesKeys(torch.nn.Module):
    """A table whose `state_dict` holds its `id_map`, if it has one."""

    __jit_unused_properties__ = ("id_seed",)
    weight: Any

    @property
    def id_seed(self) -> int:
        """torch.distributed.checkpoint expects an attribute for each key of a state."""
        keys = keys_of(self)
        if keys is None:
            raise AttributeError("id_seed")
        return keys.seed

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if keys := keys_of(self):
            refuse_rebuilding(prefix)
            keys._save(destination, prefix, self.weight)

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        _, _, missing, _, errors = rest
        keys, earlier_errors = keys_of(self), len(errors)
        taken = keys._read_saved(state, prefix, missing) if keys else {}
        super()._load_from_state_dict(state, prefix, *rest)
        if keys and len(errors) == earlier_errors:
            vars(keys).update(taken)
