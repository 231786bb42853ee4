"""The two kinds of `id_map` that a table keyed by raw ids has. Pickles name both classes."""

import math
import operator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from bagjit import _C
from bagjit._extension._ops import ops
from bagjit._ids._first_values import make_blank
from bagjit._ids._lock import changing
from bagjit._ids._state import Rules, new_state, own_copy
from bagjit._ids._tracker import Tracker
from bagjit._plan import Form
from bagjit._pytorch._arguments import require_tensor

_NOT_PICKLED = {"_tracker", "_seed_tensor", "_written_seed"}
_ONLY_PICKLED = {"_handle", "_was_blank", "_step_version", "_started"}  # the last two by 0.2.0


class IdCounts(NamedTuple):
    hits: int
    misses: int
    admissions: int
    evictions: int


class IdUsage(NamedTuple):
    """For each id that has a row, in the order of the rows."""

    ids: Tensor
    last_steps: Tensor
    counts: Tensor | None  # of lookups, aged; only with a half-life
    step: int  # the one under way, from 1


def checked_capacity(capacity: int) -> int:
    if isinstance(capacity, float):
        raise TypeError(f"capacity = {capacity}: must be an int")
    if capacity < 1:
        raise ValueError(f"capacity = {capacity}: must be at least 1")
    return operator.index(capacity)


def _checked_steps(steps: int | None, name: str) -> int | None:
    if steps is not None and not 1 <= (steps := operator.index(steps)) < 2**31:
        raise ValueError(f"{name} = {steps}: must be in [1, 2**31)")
    return steps


def as_int64(number: int, name: str) -> int:
    """An unsigned id stands for the signed one with the same bits."""
    number = operator.index(number)
    if not -(2**63) <= number < 2**64:
        raise ValueError(f"{name} = {number}: must fit in 64 bits")
    return number - 2**64 if number >= 2**63 else number


def as_ids(ids: Tensor) -> Tensor:
    require_tensor("ids", ids)
    if ids.dtype in (torch.int64, torch.int32):
        return ids
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise RuntimeError(f"ids and offsets must be integers, not {ids.dtype}")
    return ids.view(torch.int64) if ids.dtype == torch.uint64 else ids.long()


def signed(ids: Any) -> Any:
    """PyTorch can neither join nor compare its wider unsigned types."""
    is_wide = isinstance(ids, Tensor) and ids.dtype in (torch.uint16, torch.uint32, torch.uint64)
    return as_ids(ids) if is_wide else ids


def hash_settings(rows: int, padding_id: int | None) -> list[int]:
    """One feature's part in `bagjit::hash_ids`."""
    return [rows, 0, 0] if padding_id is None else [rows, 1, as_int64(padding_id, "padding_idx")]


class Keys:
    """It is no module, so that casts and DistributedDataParallel leave it alone."""

    def __init__(self, capacity: int, seed: int | None, init_std: float) -> None:
        self.capacity = checked_capacity(capacity)
        if not 0 <= init_std < math.inf:
            raise ValueError(f"init_std = {init_std}: must be finite and not negative")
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

    def _current_seed(self) -> int:
        return self.seed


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

    # Older pickles lack these.
    _eviction = "recency"
    _half_life: int | None = None
    _expire_after: int | None = None
    _has_default_row = False  # from a model file: in a lookup, unknown ids then read the last row

    def __init__(
        self,
        capacity: int,
        seed: int | None = None,
        init_std: float = 1.0,
        admit_after: int = 1,
        counters: int | None = None,
        eviction: str = "recency",
        half_life: int | None = None,
        expire_after: int | None = None,
        _state: Tensor | None = None,
    ) -> None:
        super().__init__(capacity, seed, init_std)
        if not 1 <= admit_after <= 255:
            raise ValueError(f"admit_after = {admit_after}: must be in [1, 255]")
        if counters is not None and (admit_after == 1 or counters < 1):
            raise ValueError(
                f"admission_counters = {counters}: must be at least 1, with admit_after above 1"
            )
        if eviction not in ("recency", "frequency"):
            raise ValueError(f"eviction = {eviction!r}: must be 'recency' or 'frequency'")
        self._eviction = eviction
        self._half_life = _checked_steps(half_life, "half_life")
        self._expire_after = _checked_steps(expire_after, "expire_after")
        self.admit_after = admit_after
        self._counters = counters
        self._work_in(new_state(self._rules()) if _state is None else _state)

    def _rules(self) -> Rules:
        by_frequency = self._eviction == "frequency"
        return Rules(self.capacity, self.admit_after, self._counters, by_frequency, self._half_life)

    def _work_in(self, state: Tensor) -> None:
        self._written_seed = self.seed
        self._seed_tensor = own_copy(torch.tensor(self.seed, device="cpu"))
        self._tracker = Tracker(state, self._rules(), self._expire_after, self._seed_tensor)

    def find(self, ids: Tensor) -> Tensor:
        """The row of each id, or -1 for one that has none. It admits nothing.

        Args:
            ids: Raw ids of any shape and integer type.
        """
        return self._tracker.current().find(as_ids(ids))

    def ids(self) -> Tensor:
        """The id of each row in use. Those are the first rows."""
        return _C.id_map_ids(self._handle)

    def counts(self) -> IdCounts:
        """The totals of `hits`, `misses`, `admissions` and `evictions`."""
        return IdCounts(*_C.id_map_counts(self._handle))

    def usage(self) -> IdUsage:
        """The `ids`, their `last_steps` and `counts`, and the `step` that is under way.

        `counts` is None without a half-life.
        """
        with changing:
            state = self._tracker.current()
            return IdUsage(self.ids(), *state.usage(), state.step)

    def evicted(self) -> Tensor:
        """The ids that were evicted or have expired since the step before the latest one ended.

        Read after every step, it gives each eviction once. It does not list removed ids.
        """
        return self._tracker.evicted.ids()

    def end_step(self) -> None:
        """Lets the ids so far be evicted. An optimizer's step does so by itself."""
        self._tracker.end_step()

    @property
    def shape(self) -> NoReturn:
        """A loader that assigns each entry of a state to its attribute asks for this first."""
        raise AttributeError(
            "a dynamic table's id_map is no tensor, so a loader such as Hugging Face's "
            "from_pretrained cannot assign it: build the model, and call its load_state_dict"
        )

    @property
    def _handle(self) -> object:
        return self._tracker.current().handle

    def _current_seed(self) -> int:
        loaded = int(self._seed_tensor.item())
        if loaded != self._written_seed and not self._has_given_seed:
            self.seed = loaded
        if loaded != self.seed:
            self._seed_tensor.fill_(self.seed)
        self._written_seed = self.seed
        return self.seed

    def _reset(self, weight: Tensor) -> None:
        with changing:
            self._tracker.overwrite(new_state(self._rules()), is_load=False)
            make_blank(weight)
            self._tracker.was_blank = True
            self._tracker.settle(weight)

    def __getstate__(self) -> dict[str, Any]:
        with changing:
            self._current_seed()
            own = {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}
            return own | {
                "_handle": self._tracker.current().saved(),
                "_was_blank": self._tracker.was_blank,
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in state.keys() - _ONLY_PICKLED})
        self._work_in(state["_handle"])
        self._tracker.was_blank = state.get("_was_blank", False)

    def __repr__(self) -> str:
        given = {
            "admit_after": self.admit_after,
            "eviction": None if self._eviction == "recency" else self._eviction,
            "half_life": self._half_life,
            "expire_after": self._expire_after,
        }
        return ", ".join(f"{name}={value!r}" for name, value in given.items() if value is not None)


def keys_of(module: object) -> Keys | None:
    """A user's table may have an `id_map` of its own making."""
    keys = module.__dict__.get("id_map")
    return keys if isinstance(keys, Keys) else None
