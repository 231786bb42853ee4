"""An id map's state, as the tensor in which the library's map works (see src/ids/id_state.cpp).

A `state_dict` aliases it as it does the weight, so the two stay together, and a loader may fill it
in place. The map's hash table is then built again.
"""

import ctypes
import math
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from bagjit import _C
from bagjit._ids._moves import Moves
from bagjit._plan import Form
from bagjit._pytorch._torch_private import version_of

_HEADER = 10  # int64 values
_CAPACITY, _ADMIT_AFTER, _COUNTERS, _USED, _STEP, _EVICTIONS = 1, 2, 3, 4, 5, 9
_read_int64 = struct.Struct("q").unpack_from
_LOW_HALF = 2**32 - 1
_BY_FREQUENCY = 1 << 32  # beside `admit_after`
# The two halves that the library leaves to us, counted in fp32 values.
_START = slice(2 * _USED + 1, 2 * _STEP + 2, 2)


class Start(NamedTuple):
    """The spread of a table's first values."""

    mean: float
    deviation: float


class Rules(NamedTuple):
    """What the library's map is built from. None stands for its default."""

    capacity: int
    admit_after: int
    counters: int | None
    by_frequency: bool
    half_life: int | None


class LiveState:
    def __init__(self, tensor: Tensor, buffer: Tensor | None = None) -> None:
        """Works in the tensor, which it checks. `buffer` is that of an earlier one in it."""
        if tensor.dim() != 1:
            raise ValueError(f"the id map's state has shape {list(tensor.shape)}: must be a vector")
        self.handle = _C.attach_id_map(tensor)
        with torch.inference_mode(False):
            self.tensor = tensor
            # The same memory, but a write to it does not count as one to `tensor`.
            self.buffer = tensor.data if buffer is None else buffer
        # Every call reads it, and PyTorch would take several times as long.
        self._header = (ctypes.c_char * (8 * _HEADER)).from_address(tensor.data_ptr())
        self._address, self._version = tensor.data_ptr(), version_of(tensor)
        self._buffer_version = version_of(self.buffer)
        self.note_own_change()
        self.capacity = self._seen_value(_CAPACITY) & _LOW_HALF
        self._half_life = self._seen_value(_CAPACITY) >> 32  # 0 if it keeps no counts
        self.tail: bytes | None = None  # the weight's, when it last showed no start
        mean, marked = self.buffer.view(torch.float32)[_START].tolist()
        self.start = Start(mean, -marked) if math.copysign(1, marked) < 0 else None

    def note_own_change(self) -> None:
        self._seen = self._header.raw

    def _seen_value(self, position: int) -> int:
        value: int = _read_int64(self._seen, 8 * position)[0]
        return value

    def was_overwritten(self) -> bool:
        """PyTorch does not count a write through `.data`, but the header has the ids' checksum."""
        tensor = self.tensor
        return (
            tensor.data_ptr() != self._address
            or version_of(tensor) != self._version
            or self._header.raw != self._seen
        )

    def read_again(self) -> "LiveState":
        """Takes this one's place, which from now on is good only for `find`."""
        return LiveState(self.tensor, self.buffer)

    def find(self, ids: Tensor) -> Tensor:
        request = self.handle, None, (0,), None
        return _C.translate(ids, None, Form.FIXED, (None,), (request,), False)[0]

    def rows_changed_since(self, former: "LiveState") -> Tensor:
        """Those that had an id there, and have another here, or none."""
        ids = _C.id_map_ids(self.handle)[: former.used]
        changed = torch.ones(former.used, dtype=torch.bool, device="cpu")
        changed[: len(ids)] = former.find(ids) != torch.arange(len(ids), device="cpu")
        return changed.nonzero().squeeze(1)

    def has_evictions_from_buffer(self) -> bool:
        """Whether a tool that copies a model's buffers has brought in other evictions."""
        if version_of(self.buffer) == self._buffer_version:
            return False
        return version_of(self.tensor) == self._version and (
            int(self.tensor[_EVICTIONS]) != self.evictions
        )

    @property
    def used(self) -> int:
        return self._seen_value(_USED) & _LOW_HALF

    @property
    def step(self) -> int:
        return self._seen_value(_STEP) & _LOW_HALF

    @property
    def evictions(self) -> int:
        return self._seen_value(_EVICTIONS)

    @property
    def may_learn_start(self) -> bool:
        return self.start is None and self.used < self.capacity

    def settings(self) -> Rules:
        """With every default filled in."""
        admission = self._seen_value(_ADMIT_AFTER)
        counters, by_frequency = self._seen_value(_COUNTERS), admission & _BY_FREQUENCY != 0
        return Rules(
            self.capacity,
            admission & _LOW_HALF,
            counters & _LOW_HALF,
            by_frequency,
            self._half_life,
        )

    def converted(self, rules: Rules) -> tuple["LiveState", Moves]:
        """The same ids under other rules, in new memory, without those that no longer fit."""
        with torch.inference_mode(False):
            tensor, moves = _C.convert_id_state(self.saved(), rules)
        other = LiveState(tensor)
        if self.start is not None:
            other.set_start(self.start)
        return other, Moves(*moves, self.capacity, rules.capacity)

    def moves(self, made: tuple[Tensor, Tensor, int, int, Tensor] | None) -> Moves | None:
        """Takes the result of a call that may have freed rows."""
        self.note_own_change()
        return None if made is None else Moves(*made, self.capacity, self.capacity)

    def saved(self) -> Tensor:
        """The tensor, with the hits and misses so far."""
        _C.save_id_map(self.handle, self.tensor)
        self.note_own_change()
        return self.tensor

    def set_start(self, start: Start) -> None:
        """The deviation's sign bit tells that there is one."""
        halves = self.tensor.data.view(torch.float32)[_START]
        halves[0], halves[1] = start.mean, -start.deviation
        self.start = Start(float(halves[0]), -float(halves[1]))
        self.note_own_change()

    def _uses(self) -> Tensor:
        values = self.tensor.data[_HEADER + self.capacity :].view(torch.int32)
        columns = 2 if self._half_life else 1
        return values[: columns * self.capacity].view(self.capacity, columns)

    def last_steps(self) -> Tensor:
        """A view of the step in which each row was last used."""
        return self._uses()[:, 0]

    def row_ids(self) -> Tensor:
        """A view of the id of each row in use."""
        return self.tensor.data[_HEADER : _HEADER + self.used]

    def next_to_evict(self) -> int:
        """About: counts are read as they were stored, without their ageing."""
        by_frequency = self.settings().by_frequency
        return int(self._uses()[: self.used, int(by_frequency)].argmin()) if self.used else 0

    def usage(self) -> tuple[Tensor, Tensor | None]:
        """The last step of each row in use, and its count if there is one."""
        steps, *counts = (self._uses()[: self.used].long() & _LOW_HALF).T.contiguous()
        return steps, counts[0] if counts else None

    def steps_without(self, released: Tensor) -> Tensor:
        """A copy of `last_steps` with this step's rows in the mask moved to the step before."""
        step, last_steps = self.step, self.last_steps()
        now, before = torch.tensor([step, step - 1], device="cpu").int()
        return last_steps.masked_fill((last_steps == now) & released, before)

    def with_last_steps(self, last_steps: Tensor) -> "LiveState":
        self.saved()
        self.last_steps().copy_(last_steps)
        return self.read_again()


def new_state(rules: Rules) -> Tensor:
    with torch.inference_mode(False):
        return _C.new_id_state(rules)


def own_copy(state: Tensor) -> Tensor:
    with torch.inference_mode(False):
        state = state.detach().as_subclass(Tensor)
        return state.to("cpu", copy=True, memory_format=torch.contiguous_format)


def adopted(state: Tensor) -> Tensor:
    """The tensor itself if a map can work in it."""
    is_plain = type(state) is Tensor and state.is_cpu and not state.is_inference()
    return state if is_plain and state.is_contiguous() else own_copy(state)
