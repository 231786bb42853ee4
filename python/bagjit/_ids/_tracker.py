"""Keeps an id map up with what others do: writes to its state or its weight, and optimizers."""

from collections.abc import Callable

from torch import Tensor

from bagjit import _C
from bagjit._ids import _optimizers
from bagjit._ids._lock import changing, wait_for_changes_at_fork
from bagjit._ids._state import LiveState, adopted
from bagjit._ids._training import Training


class Tracker:
    def __init__(self, state: Tensor) -> None:
        self.state = LiveState(adopted(state))  # `current` first looks for writes to it
        self.training = Training()
        self.weight_id = 0  # of the weight that it was last trained with
        self.was_blank = False  # its weight was, and has had no gradient since
        self._settings = self.state.settings()
        _optimizers.watch_steps()
        wait_for_changes_at_fork()

    def current(self) -> LiveState:
        if self.state.was_overwritten():
            with changing:
                if self.state.was_overwritten():  # and not by another thread's admission
                    self.take(self._overwritten_state(), is_load=False)
        return self.state

    def settle(self, weight: Tensor) -> LiveState:
        """`current`, which also ends the step if the weight has changed."""
        state = self.current()
        if self.training.settle(weight):
            self.end_step()
        return state

    def end_step(self) -> None:
        with changing:
            state = self.current()
            _C.end_step(state.handle)
            state.note_own_change()
            self.training.end_step()

    def release_unneeded(self, weight: Tensor) -> Callable[[], None]:
        """Takes the rows with no gradient to come out of the step. Returns what undoes that."""
        before = self.state.last_steps().clone()
        released = ~self.training.pending.rows_in_need(weight)
        self.state = self.state.with_last_steps(self.state.steps_without(released))

        def undo() -> None:
            self.state = self.state.with_last_steps(before)

        return undo

    # Other states

    def take(self, state: LiveState, is_load: bool) -> None:
        former, self.state = self.state, state
        self.training.note_other_ids(former, state, is_load)

    def overwrite(self, values: Tensor, is_load: bool) -> None:
        """In place, so that an earlier `state_dict` follows as its weight does."""
        with changing:
            self.state.tensor.copy_(values)
            self.take(self.state.read_again(), is_load)

    def require_settings(self, state: LiveState, key: str) -> None:
        for name, theirs in state.settings().items():
            if theirs == (own := self._settings[name]):
                continue
            if name == "admission_counters":
                raise RuntimeError(f"{key} was saved with other {name} than the module's")
            raise RuntimeError(
                f"{key} was saved with {name}={theirs}, but the module has {name}={own}"
            )

    def _overwritten_state(self) -> LiveState:
        advice = "Give the table a whole state with load_state_dict"
        if self.state.has_evictions_from_buffer():
            raise RuntimeError(
                "a dynamic table was given the buffers of one that has evicted ids, as by "
                "AveragedModel or DistributedDataParallel, so a row may hold the average of two "
                f"ids. {advice}"
            )
        try:
            state = self.state.read_again()
        except ValueError as error:
            raise RuntimeError(
                f"a dynamic table's id map was overwritten in place, as by averaging it: {error}. "
                f"{advice}"
            ) from None
        self.require_settings(state, "the id_map that was loaded in place")
        return state

    # Optimizers' steps

    def follow_steps(self, weight: Tensor) -> None:
        if self.weight_id != id(weight):
            _optimizers.tell_of_steps(self)
            self.weight_id = id(weight)

    def before_step(self, weight: Tensor) -> None:
        self.training.follow_load(weight, self.settle(weight))

    def after_step(self) -> None:
        self.training.note_own_optimizer()
        if self.training.step_version is not None:
            self.end_step()
