"""Saving a model file, and its deltas."""

import contextlib
import ctypes
import os
import threading
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch.nn import Module

from bagjit import _C
from bagjit._ids._lock import changing, require_no_change_under_way
from bagjit._ids._maps import IdMap, keys_of
from bagjit._tables import Formats, is_shard
from bagjit.serving._contents import Feature, Selection, Table, contents_of
from bagjit.serving._loaded import LoadedModel

Path = str | os.PathLike[str]
Attachments = Mapping[str, bytes | bytearray | memoryview | None]


def save(
    path: Path,
    model: Module,
    format: Formats = None,
    *,
    leave_out: Iterable[str] = (),
    sequences: Iterable[str] = (),
    attachments: Attachments | None = None,
) -> int:
    """Saves the model's tables and features, or leaves the earlier file.

    It refuses a table or collection with a hook or its own `forward`; TorchRec's feature processors
    other than position weights, and its collision modules other than `MCHManagedCollisionModule`;
    and the tables of TorchRec's quantized, fused or sharded collections, FBGEMM, `torch.ao`, a
    captured graph or another embedding class.

    Args:
        path: The file, which is replaced in one step.
        model: A module with tables. It stays as it is. If it is sharded, every rank must call this,
            and the first one writes the file, by its own arguments.
        format: As in `bagjit.quantize`, or "fp32", "bf16" or "fp16". It converts the rows on their
            way to the file.
        leave_out: The paths of modules, or their ends. Any other module that a file cannot stand
            for is refused.
        sequences: The names of `Embedding`s' features that give a row for each index. Beside a
            feature that pools, the others sum their bags.
        attachments: Bytes that belong to this version, by name, such as the dense layers. A
            `LoadedModel` keeps those that it has, unless one is given again or as None.

    Returns:
        The version.
    """
    selection = _selection(model, format, leave_out, sequences)
    return _export(None, path, selection, _attachments_of(selection), attachments, False)[0]


class Exporter:
    """Saves a model as it trains. It keeps 8 bytes for each row, to tell which have changed.

    Args:
        model: As in `save`.
        format: As in `save`.
        leave_out: As in `save`.
        sequences: As in `save`.
    """

    def __init__(
        self,
        model: Module,
        format: Formats = None,
        *,
        leave_out: Iterable[str] = (),
        sequences: Iterable[str] = (),
    ) -> None:
        first = Selection(model, format, leave_out, sequences)
        self._arguments = model, format, first.leave_out, first.sequences
        self._handle = _C.new_exporter()
        self._saving = threading.RLock()  # a signal's handler may save too
        # Of the last file. save_model_file sets both.
        self.version: int | None = None
        self._attachments = _attachments_of(first)

    def save(self, path: Path, *, attachments: Attachments | None = None) -> None:
        """Saves the whole model, which is the base of the next delta.

        Args:
            path: The file, which is replaced in one step.
            attachments: The new and the changed ones. The last file's others stay, and a value of
                None removes one.
        """
        self._save(path, attachments, delta=False)

    def save_delta(self, path: Path, *, attachments: Attachments | None = None) -> int:
        """Saves the rows and the attachments that differ from the last file's.

        Args:
            path: The file. It must not hold a whole model, or a delta that this one builds on.
            attachments: As in `Exporter.save`.

        Returns:
            The count of its rows.
        """
        return self._save(path, attachments, delta=True)

    def _save(self, path: Path, attachments: Attachments | None, delta: bool) -> int:
        selection = _selection(*self._arguments)
        with self._saving:
            given = selection, self._attachments, attachments
            self.version, rows = _export(self, path, *given, delta)
        return rows


def _selection(
    model: Module, format: Formats, leave_out: Iterable[str], sequences: Iterable[str]
) -> Selection:
    selection = Selection(model, format, leave_out, sequences)
    if any(map(_may_admit, selection.modules)):
        require_no_change_under_way()
    return selection


def _export(
    exporter: Exporter | None,
    path: Path,
    selection: Selection,
    earlier: Mapping[str, bytes],
    attachments: Attachments | None,
    delta: bool,
) -> tuple[int, int]:
    export = None
    if shards := {each: paths[0] for each, paths in selection.modules.items() if is_shard(each)}:
        from bagjit.distributed._export import ShardedExport

        export = ShardedExport(shards)

    def write_file() -> tuple[int, int]:
        contents = contents_of(selection, export)
        return write(exporter, path, *contents, merged(earlier, attachments), delta)

    # Two readings can agree on ids whose rows another thread has yet to start, so that one waits.
    with changing if any(map(_may_admit, selection.modules)) else contextlib.nullcontext():
        return write_file() if export is None else export.run(write_file)


def _may_admit(module: Module) -> bool:
    if not isinstance(keys := keys_of(module), IdMap):
        return False
    learns = module.training and any(p.requires_grad for p in module.parameters(recurse=False))
    return learns or keys._tracker.training.has_trained


def merged(earlier: Mapping[str, bytes], given: Attachments | None) -> dict[str, bytes]:
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"attachments is a {type(given).__name__}: must be a dictionary")
    result = dict(earlier)
    for name, data in (given or {}).items():
        if not isinstance(name, str):
            raise TypeError(f"attachments has the key {name!r}: must be a string")
        if data is None:
            result.pop(name, None)
            continue
        try:
            result[name] = data if type(data) is bytes else memoryview(data).tobytes()
        except TypeError:
            raise TypeError(
                f"attachments[{name!r}] is a {type(data).__name__}: must be bytes, such as "
                "Path.read_bytes() gives"
            ) from None
    return result


def write(
    exporter: Exporter | None,
    path: Path,
    tables: Sequence[Table],
    features: Sequence[Feature],
    attachments: dict[str, bytes],
    delta: bool,
) -> tuple[int, int]:
    """The version, and the rows of a delta. `attachments` are all that the version has."""
    encoded = tuple((name.encode(), data) for name, data in attachments.items())
    contents = tuple(map(_fields_of, tables)), tuple(features), encoded, attachments
    return _C.save_model_file(exporter, os.fsencode(path), *contents, delta)


def _fields_of(table: Table) -> tuple[object, ...]:
    """A streamed table goes as a weight without rows, with their count and a way to copy them."""
    read_rows, weight = table.read_rows, table.weight
    if read_rows is None:
        return table

    def copy_rows(first: int, count: int, address: int) -> None:
        rows = read_rows(first, count)
        if (rows.shape, rows.dtype) != ((count, weight.shape[1]), weight.dtype):
            raise ValueError(
                f"table {table.name.decode()!r} gave {list(rows.shape)} of {rows.dtype}: must give "
                f"{[count, weight.shape[1]]} of {weight.dtype}"
            )
        if rows.nbytes != 0:
            memory = (ctypes.c_char * rows.nbytes).from_address(address)
            torch.frombuffer(memory, dtype=rows.dtype).view(rows.shape).copy_(rows.detach())

    empty = torch.empty(0, weight.shape[1], dtype=weight.dtype, device="cpu")
    return (*table._replace(weight=empty)[:-1], (len(weight), copy_rows))


def _attachments_of(selection: Selection) -> dict[str, bytes]:
    """Those of the loaded models in it."""
    found: dict[str, bytes] = {}
    for module in selection.modules:
        for name, data in module.attachments.items() if isinstance(module, LoadedModel) else ():
            if found.setdefault(name, data) != data:
                raise ValueError(f"two loaded models have different attachments named {name!r}")
    return found
