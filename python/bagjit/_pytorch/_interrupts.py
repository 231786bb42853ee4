"""Keeps Ctrl-C out of a change that must be whole."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def without_interruption() -> Iterator[None]:
    """Ctrl-C takes effect at the end of the block."""
    handler, caught = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])
