"""What comes before and after `_C.translate` for each map of a call."""

from dataclasses import dataclass

from torch import Tensor

from bagjit._ids import _strays
from bagjit._ids._maps import IdMap
from bagjit._ids._reuse import Reuse
from bagjit._pytorch._torch_private import version_of

# The rows that got a new id, how many of the first were free, the bytes of a few of the others
# before and after, and the ids that those had.
Started = tuple[Tensor, int, bytearray, bytearray, Tensor]
# The weight, whether it may evict, the seed, the deviation, and whether it draws for free rows.
Admission = tuple[Tensor, bool, int, float, bool]
Request = tuple[object, int | None, tuple[int, ...], Admission | None]


@dataclass(slots=True)
class MapUse:
    """The features of a call that go through one map in one way."""

    keys: IdMap
    weight: Tensor
    padding: int | None
    admits: bool
    features: tuple[int, ...]
    _first_values: Tensor | None = None  # of the reused rows, where they have a mean

    def request(self, trains: bool) -> Request:
        keys, weight, tracker = self.keys, self.weight, self.keys._tracker
        state = tracker.settle(weight, trains=trains)
        if not self.admits:
            return state.handle, self.padding, self.features, None
        if tracker.training.step_version is None:
            if trains and weight.is_inference():
                raise RuntimeError("a dynamic table that was made in inference mode cannot train")
            tracker.notice_start(weight)
            _strays.look_before_training()
        if trains:
            tracker.training.before_admission(weight, state)
        deviation = keys.init_std if state.start is None else state.start.deviation
        admission = weight, trains, keys._current_seed(), deviation, state.start is None
        return state.handle, self.padding, self.features, admission

    def note_call(
        self, rows: Tensor, bounds: list[int], started: Started | None, trains: bool
    ) -> None:
        """It may be repeated, after an interruption."""
        weight, tracker = self.weight, self.keys._tracker
        if self.admits:
            tracker.state.note_own_change()
            if trains:
                tracker.evicted.begin()
            if started is not None:
                self._restart(*started)
                tracker.watch.note(weight, tracker.state)
            if trains:
                tracker.training.step_version = version_of(weight)
                tracker.stepping_weight = weight
            tracker.follow_steps(weight)
        if trains and weight.requires_grad:
            tracker.was_blank = False
            tracker.training.pending.add(rows, bounds, self.features, self.admits)
            if not self.admits and weight.is_leaf:
                tracker.follow_steps(weight)

    def _restart(
        self, rows: Tensor, were_free: int, before: bytearray, after: bytearray, evicted: Tensor
    ) -> None:
        tracker = self.keys._tracker
        start, reuse = tracker.state.start, None
        if were_free < rows.numel():
            reuse = Reuse(rows[were_free:] if were_free else rows, before, after, self.weight.dtype)
            tracker.evicted.add(evicted)
            tracker.watch.handed_in_step = int(rows[-1])
            if start is not None and start.mean:
                if self._first_values is None:
                    self._first_values = self.weight.data[reuse.rows] + start.mean
                self.weight.data[reuse.rows] = self._first_values
                reuse.note_own_write(self.weight)
        tracker.training.restart(self.weight, rows, start is None or reuse is not None, reuse)
