"""The two kinds of `id_map` that a table keyed by raw ids has. Pickles name both classes."""

import functools
import math
import operator
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bagjit import _C
from bagjit._extension._ops import ops
from bagjit._ids import _optimizers
from bagjit._ids._copies import Reuse
from bagjit._ids._first_values import is_blank, make_blank, measured
from bagjit._ids._state import LiveState, adopted, new_state, own_copy
from bagjit._ids._torchrec_tools import refuse_rebuilding
from bagjit._ids._training import Training
from bagjit._operations._lookups import Form
from bagjit._pytorch._torch_private import version_of

Started = tuple[Tensor, int, bytearray, bytearray]  # see `_C.translate`

# A pickle has the state under "_handle". The last two are in those of 0.2.0.
_NOT_PICKLED = {
    *("_live", "_training", "_settings", "_seed_tensor", "_written_seed", "_handle"),
    *("_step_version", "_started"),
}

# Held while any map changes, along with what must follow it.
changing = threading.RLock()


@functools.cache
def _wait_for_changes_at_fork() -> None:
    release = changing.release
    os.register_at_fork(before=changing.acquire, after_in_parent=release, after_in_child=release)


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

    def _current_seed(self) -> int:
        return self.seed

    def _read_saved(
        self, state: dict[str, Any], prefix: str, missing: list[str], assigns: bool
    ) -> Callable[[Tensor], None]:
        """Takes its entries out of the state and checks them. Returns what then loads them."""
        if prefix + "id_map" in state:
            raise RuntimeError(f"the state has {prefix}id_map, but the table has hashed=True")
        return lambda weight: None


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
        _state: Tensor | None = None,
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
        self._work_in(new_state(capacity, admit_after, counters) if _state is None else _state)

    _was_blank = False  # its weight was, and has had no gradient since

    def _work_in(self, state: Tensor) -> None:
        self._live, self._training = LiveState(adopted(state)), Training()
        self._settings = self._live.settings()
        self._written_seed = self.seed
        self._seed_tensor = own_copy(torch.tensor(self.seed, device="cpu"))
        _optimizers.watch_steps()
        _wait_for_changes_at_fork()

    def find(self, ids: Tensor) -> Tensor:
        return self._catch_up().find(as_ids(ids))

    def ids(self) -> Tensor:
        """The id of each row in use. Those are the first rows."""
        return _C.id_map_ids(self._handle)

    def counts(self) -> IdCounts:
        return IdCounts(*_C.id_map_counts(self._handle))

    def end_step(self) -> None:
        """Lets the ids so far be evicted. An optimizer's step does so by itself."""
        with changing:
            _C.end_step(self._handle)
            self._live.note_own_change()
            self._training.end_step()

    # The state, which others may write

    @property
    def _handle(self) -> object:
        return self._catch_up().handle

    def _catch_up(self) -> LiveState:
        if self._live.was_overwritten():
            with changing:
                if self._live.was_overwritten():  # and not by another thread's admission
                    self._take(self._overwritten_state(), is_load=False)
        return self._live

    def _overwritten_state(self) -> LiveState:
        advice = "Give the table a whole state with load_state_dict"
        if self._live.has_evictions_from_buffer():
            raise RuntimeError(
                "a dynamic table was given the buffers of one that has evicted ids, as by "
                f"AveragedModel, so a row may hold the average of two ids. {advice}"
            )
        try:
            state = self._live.read_again()
        except ValueError as error:
            raise RuntimeError(
                f"a dynamic table's id map was overwritten in place, as by averaging it: {error}. "
                f"{advice}"
            ) from None
        self._require_settings(state, "the id_map that was loaded in place")
        return state

    def _take(self, state: LiveState, is_load: bool) -> None:
        former, self._live = self._live, state
        self._training.note_other_ids(former, state, is_load)

    def _overwrite(self, values: Tensor, is_load: bool) -> None:
        """In place, so that an earlier `state_dict` follows as its weight does."""
        with changing:
            self._live.tensor.copy_(values)
            self._take(self._live.read_again(), is_load)

    def _require_settings(self, state: LiveState, key: str) -> None:
        for name, theirs in state.settings().items():
            if theirs == (own := self._settings[name]):
                continue
            if name == "admission_counters":
                raise RuntimeError(f"{key} was saved with other {name} than the module's")
            raise RuntimeError(
                f"{key} was saved with {name}={theirs}, but the module has {name}={own}"
            )

    def _current_seed(self) -> int:
        loaded = int(self._seed_tensor)
        if loaded != self._written_seed and not self._has_given_seed:
            self.seed = loaded
        if loaded != self.seed:
            self._seed_tensor.fill_(self.seed)
        self._written_seed = self.seed
        return self.seed

    # Calls

    def _settle(self, weight: Tensor) -> LiveState:
        state = self._catch_up()
        if self._training.settle(weight):
            self.end_step()
        return state

    def _admission(self, weight: Tensor, trains: bool) -> tuple[Tensor, bool, int, float, bool]:
        """The settings of `_C.translate`."""
        if self._training.step_version is None:
            if trains and weight.is_inference():
                raise RuntimeError("a dynamic table that was made in inference mode cannot train")
            self._learn_start(weight)
        if trains:
            self._training.before_admission(weight, self._live)
        start = self._live.start
        deviation = self.init_std if start is None else start.deviation
        return weight, trains, self._current_seed(), deviation, start is None

    def _learn_start(self, weight: Tensor) -> None:
        """Rows that no id has had yet hold anything but zeros only if the user has set them."""
        state = self._live
        is_untouched = self._was_blank and state.used == 0
        if state.used == self.capacity or (state.start is not None and not is_untouched):
            return
        free_rows = weight.detach()[state.used :]
        telling = free_rows if is_untouched else free_rows[-1:]
        is_set = not is_blank(telling) if self._was_blank else telling.any()
        if is_set and (start := measured(free_rows)) is not None:
            state.set_start(start)

    def _note_admission(self, weight: Tensor, started: Started | None, trains: bool) -> None:
        self._live.note_own_change()
        if started is not None:
            rows, were_free, before, after = started
            reused, start = rows[were_free:], self._live.start
            if start is not None and len(reused):
                weight.data[reused] += start.mean
            drawn = start is None or len(reused) > 0
            self._training.restart(weight, rows, drawn, Reuse(reused, before, after))
        if trains:
            self._training.step_version = version_of(weight)
        _optimizers.tell_of_steps(self, weight)

    def _note_gradient(
        self, weight: Tensor, rows: Tensor, spans: Sequence[slice], admits: bool
    ) -> None:
        self._was_blank = False
        self._training.pending.add(rows, spans, admits)
        if not admits and weight.is_leaf:
            _optimizers.tell_of_steps(self, weight)

    def _release_unneeded(self, weight: Tensor) -> Callable[[], None]:
        """Takes the rows with no gradient to come out of the step. Returns what undoes that."""
        before = self._live.last_steps().clone()
        released = ~self._training.pending.rows_in_need(weight)
        self._live = self._live.with_last_steps(self._live.steps_without(released))

        def undo() -> None:
            self._live = self._live.with_last_steps(before)

        return undo

    # Optimizers' steps

    def _rows_started(self) -> list[Tensor]:
        return self._training.started

    def _before_step(self, weight: Tensor) -> None:
        with changing:
            self._training.follow_load(weight, self._settle(weight))

    def _before_other_step(self, parameters: list[Tensor]) -> None:
        self._training.require_no_copy(parameters)

    def _after_step(self) -> None:
        with changing:
            self._training.note_own_optimizer()
            if self._training.step_version is not None:
                self.end_step()

    # Saving and loading

    def _reset(self, weight: Tensor) -> None:
        self._overwrite(new_state(self.capacity, self.admit_after, self._counters), is_load=False)
        make_blank(weight)
        self._was_blank = True
        self._settle(weight)

    def _save(self, destination: dict[str, Any], prefix: str, weight: Tensor) -> None:
        with changing:
            state = self._settle(weight)
            if self._was_blank and weight.requires_grad and weight.is_cpu:
                self._learn_start(weight)
            self._current_seed()
            destination[prefix + "id_map"] = state.saved().detach()
            destination[prefix + "id_seed"] = self._seed_tensor.detach()

    def _read_saved(
        self, state: dict[str, Any], prefix: str, missing: list[str], assigns: bool
    ) -> Callable[[Tensor], None]:
        keys = prefix + "id_map", prefix + "id_seed"
        missing += [key for key in keys if key not in state]
        saved, seed = (state.pop(key, None) for key in keys)
        # Pruning and parametrizations store the weight under other names.
        names = f"{prefix}weight", f"{prefix}parametrizations.weight."
        if (saved is None) == any(key.startswith(names) for key in state):
            raise RuntimeError(
                f"the state has only one of {prefix}weight and {keys[0]}: a dynamic table loads "
                "both or neither, since the rows would belong to other ids"
            )
        seed = None if seed is None else int(seed)
        own = self._live.tensor
        checked = None
        if type(saved) is Tensor and saved.is_cpu and saved.is_set_to(own):
            self._catch_up()  # a loader may have filled it
        elif saved is not None:
            checked = LiveState(adopted(saved) if assigns else own_copy(saved))
            self._require_settings(checked, keys[0])

        def load(weight: Tensor) -> None:
            if checked is not None and assigns:  # the weight is the state's own too
                self._take(checked, is_load=True)
            elif checked is not None:
                self._overwrite(checked.tensor, is_load=True)
            if seed is not None:
                self._seed_tensor.fill_(seed)
                self._current_seed()
            if saved is not None:
                self._was_blank = self._live.used == 0 and is_blank(weight.detach()[-1:])
                self._settle(weight)

        return load

    def __getstate__(self) -> dict[str, Any]:
        with changing:
            self._current_seed()
            own = {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}
            return own | {"_handle": self._catch_up().saved()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in state.keys() - _NOT_PICKLED})
        self._work_in(state["_handle"])

    def __repr__(self) -> str:
        return f"admit_after={self.admit_after}"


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
        return keys._current_seed()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if keys := keys_of(self):
            refuse_rebuilding(prefix)
            keys._save(destination, prefix, self.weight)

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        metadata, _, missing, _, errors = rest
        keys, earlier_errors = keys_of(self), len(errors)
        assigns = metadata.get("assign_to_params_buffers", False)
        load = keys._read_saved(state, prefix, missing, assigns) if keys else None
        super()._load_from_state_dict(state, prefix, *rest)
        if load and len(errors) == earlier_errors:
            load(self.weight)
