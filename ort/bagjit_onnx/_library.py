"""The library of operators, and the calls that go into it."""

import ctypes
import functools
import os
from pathlib import Path


def library_path() -> str:
    """Returns the file to give to `SessionOptions.register_custom_ops_library`."""
    return str(Path(__file__).with_name("libbagjit_onnx.so"))


def update(path: str | os.PathLike[str], update: str | os.PathLike[str]) -> None:
    """Changes the live tables of this process's sessions, while they run.

    Args:
        path: The model file that the sessions' nodes name.
        update: The file of a delta, or of a whole model with the same features.

    Raises:
        ValueError: No session has opened `path`, or the update is refused.
    """
    paths = [os.fsencode(file) for file in (path, update)]
    if any(b"\0" in file for file in paths):
        raise ValueError("a path must not hold a zero byte")
    call("update", *paths)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(library_path())


def call(name: str, *arguments: object) -> None:
    function = _library()[f"bagjit_onnx_{name}"]
    function.restype = ctypes.c_char_p
    if (message := function(*arguments)) is not None:
        raise ValueError(message.decode(errors="replace"))
