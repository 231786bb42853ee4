"""The lock that is held while any id map changes, along with what must follow it."""

import functools
import os
import threading

changing = threading.RLock()


def require_no_change_under_way() -> None:
    """The lock would let its own thread in."""
    if changing._is_owned():  # type: ignore[attr-defined]
        raise RuntimeError(
            "a dynamic table cannot be saved while this thread is changing or saving one, as in a "
            "signal's handler: set a flag there, and save after the step"
        )


@functools.cache
def wait_for_changes_at_fork() -> None:
    release = changing.release
    os.register_at_fork(before=changing.acquire, after_in_parent=release, after_in_child=release)
