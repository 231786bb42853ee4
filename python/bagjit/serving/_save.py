"""Saving a model file, and its deltas."""

import os
import threading
from collections.abc import Iterable

from torch.nn import Module

from bagjit import _C
from bagjit._tables import Formats
from bagjit.serving._contents import contents_of

Path = str | os.PathLike[str]


def save(
    path: Path, model: Module, format: Formats = None, *, leave_out: Iterable[str] = ()
) -> int:
    """Saves the model's tables and features, or leaves the earlier file. Returns the version.

    `format` is as in `bagjit.quantize`, and may also be "fp32", "bf16" or "fp16". It converts the
    rows on their way to the file, and the model stays as it is. A module that a file cannot stand
    for is refused, unless `leave_out` has its path or the end of it.
    """
    contents = contents_of(model, format, _paths_of(leave_out))
    return _C.save_model_file(None, os.fsencode(path), *contents, False)[0]


class Exporter:
    """Saves a model as it trains. It keeps 8 bytes for each row, to tell which have changed."""

    def __init__(
        self, model: Module, format: Formats = None, *, leave_out: Iterable[str] = ()
    ) -> None:
        self._model, self._format, self._leave_out = model, format, _paths_of(leave_out)
        self._handle = _C.new_exporter()
        self._saving = threading.RLock()  # a signal's handler may save too
        self.version: int | None = None  # of the last file; save_model_file sets it

    def save(self, path: Path) -> None:
        """Saves the whole model, which is the base of the next delta."""
        self._save(path, delta=False)

    def save_delta(self, path: Path) -> int:
        """Saves the rows that differ from the last file's, and returns their count."""
        return self._save(path, delta=True)

    def _save(self, path: Path, delta: bool) -> int:
        contents = contents_of(self._model, self._format, self._leave_out)
        with self._saving:
            return _C.save_model_file(self, os.fsencode(path), *contents, delta)[1]


def _paths_of(leave_out: Iterable[str]) -> tuple[str, ...]:
    if isinstance(leave_out, str):
        raise TypeError("leave_out is one path: must be a list of them")
    return tuple(leave_out)
