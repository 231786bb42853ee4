"""The lock that is held while any id map changes, along with what must follow it."""

import functools
import os
import threading

changing = threading.RLock()


@functools.cache
def wait_for_changes_at_fork() -> None:
    release = changing.release
    os.register_at_fork(before=changing.acquire, after_in_parent=release, after_in_child=release)
