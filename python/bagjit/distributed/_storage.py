"""Writes and reads one checkpoint's folder through torch.distributed.checkpoint."""

import contextlib
import dataclasses
import errno
import io
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex

from bagjit.distributed import _checksums
from bagjit.distributed._checksums import MANIFEST, Extent, FileSums
from bagjit.distributed._chunks import chunk_at
from bagjit.distributed._exchange import Exchange
from bagjit.distributed._folders import METADATA, flush

VERSION = 2  # 1 has no manifest


class Pickled:
    """Any object as one entry, even a tensor."""

    def __init__(self, name: str, value: Any) -> None:
        self.stream = io.BytesIO()
        try:
            torch.save(value, self.stream)
            self.stream.seek(0)
            torch.load(self.stream, weights_only=False)
        except Exception as error:
            raise RuntimeError(
                f"cannot save {name}: it must pickle and unpickle: {error}"
            ) from error


class Draft:
    """A checkpoint that no load takes for complete until `commit`."""

    def __init__(self, folder: Path, exchange: Exchange) -> None:
        self._folder = folder
        self._exchange = exchange
        self._files = _Files()
        self._sums: dict[str, Any] = {}  # of all ranks' files
        self._errors = lambda: plain_errors(f"cannot save {folder}")

    def write(self, entries: dict[str, Any]) -> Metadata:
        """Every rank must call it."""
        writer = _Writer(self._folder)
        writer.fs = self._files
        with self._errors():
            metadata: Metadata = dcp.save(
                entries,
                storage_writer=writer,
                planner=_SavePlanner(),
                process_group=self._exchange.group,
            )
        own = {name: dataclasses.asdict(sums) for name, sums in self._files.sums.items()}
        for text in self._exchange.gather_text(json.dumps(own)):
            self._sums |= json.loads(text)
        return metadata

    def commit(self) -> None:
        """On rank 0."""
        folder, draft = self._folder, self._files.draft_metadata
        with self._errors():
            _checksums.check_sizes(folder, {name: s["size"] for name, s in self._sums.items()})
            self._sums[METADATA] = self._sums.pop(draft.name)
            (folder / MANIFEST).write_text(_checksums.manifest_text(VERSION, self._sums))
            flush(folder / MANIFEST)
            flush(folder)
            draft.rename(folder / METADATA)
            flush(folder)
            flush(folder.parent)


class Stored:
    """A complete checkpoint, whose files have their sizes. Reading needs no other rank."""

    def __init__(self, folder: Path, open_files: contextlib.ExitStack) -> None:
        self._folder = folder
        self._files = _KeptFiles(open_files)
        self._errors = lambda: plain_errors(f"cannot load {folder}")
        self._manifest: dict[str, Any] | None = None
        if (folder / MANIFEST).exists():
            with plain_errors(f"cannot load {folder / MANIFEST}"):
                self._manifest = json.loads((folder / MANIFEST).read_bytes())
                version = self._manifest["version"]
            self._check_version(version)
        with self._errors():
            self.metadata = self._checked_metadata()
        if "bagjit" not in self.metadata.state_dict_metadata:
            raise ValueError(f"{folder} was not written by bagjit.distributed.save")
        self.header: dict[str, Any] = self.read({"bagjit": None})["bagjit"]
        self._check_version(self.header["version"])
        if self.header["version"] > 1 and self._manifest is None:
            raise RuntimeError(f"cannot load {folder}: {MANIFEST} is missing")

    @property
    def identity(self) -> str:
        return f"{self._folder.name} {self._manifest}"

    def check(self, rooms: dict[str, Any]) -> None:
        """Holds to their checksums all the bytes that `fill` would read."""
        with self._errors():
            plan = create_default_local_load_plan(rooms, self.metadata)
            extents = {self._extent(item.storage_index) for item in plan.items}
            for extent in extents:
                self._files.keep(self._folder / extent.file)
            if self._manifest is None:
                _checksums.check_archives(self._folder, sorted(extents))
            else:
                _checksums.check_blocks(self._folder, self._manifest, extents)

    def fill(self, rooms: dict[str, Any]) -> None:
        """Reads tensors in place, and puts an object in the place of each None."""
        planner = _LoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        reader = _Reader(self._folder, self.metadata)
        reader.fs = self._files
        with self._errors():
            dcp.load(rooms, storage_reader=reader, planner=planner, no_dist=True)

    def read(self, rooms: dict[str, Any]) -> dict[str, Any]:
        self.check(rooms)
        self.fill(rooms)
        return rooms

    def _check_version(self, version: int) -> None:
        if version not in range(1, VERSION + 1):
            raise ValueError(
                f"{self._folder} has version {version}, and this bagjit reads up to {VERSION}"
            )

    def _checked_metadata(self) -> Metadata:
        if self._manifest is not None:
            sizes = {name: sums["size"] for name, sums in self._manifest["files"].items()}
            _checksums.check_sizes(self._folder, sizes)
            whole = Extent(METADATA, 0, sizes[METADATA])
            _checksums.check_blocks(self._folder, self._manifest, [whole])
        metadata = dcp.FileSystemReader(self._folder).read_metadata()
        if self._manifest is None:
            places = sorted(metadata.storage_data.values(), key=lambda at: at.offset)
            ends = {at.relative_path: at.offset + at.length for at in places}
            _checksums.check_sizes(self._folder, ends)
        return metadata

    def _extent(self, index: MetadataIndex) -> Extent:
        place = self.metadata.storage_data[index]
        return Extent(place.relative_path, place.offset, place.length)


@contextlib.contextmanager
def plain_errors(what: str) -> Iterator[None]:
    """CheckpointException is no Exception, so that an ordinary `except` would miss it."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except dcp.CheckpointException as error:
        cause, _ = error.failures[min(error.failures)]
        if isinstance(cause, KeyboardInterrupt | SystemExit):
            raise cause from None
        raise RuntimeError(f"{what}: {_explain(cause)}") from error
    except Exception as error:
        raise RuntimeError(f"{what}: {_explain(error)}") from error


def _explain(error: BaseException) -> str:
    is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    return f"the disk is full: {error}" if is_full else str(error)


class _SummedFile(io.BufferedWriter):
    def __init__(self, path: Path) -> None:
        super().__init__(path.open("wb", buffering=0))
        self.sums = FileSums()
        self.first_error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            count = super().write(data)
        except OSError as error:
            self.first_error = self.first_error or error
            raise
        self.sums.extend(data)
        return count


class _Files(FileSystem):
    draft_metadata: Path

    def __init__(self) -> None:
        self.sums: dict[str, FileSums] = {}

    @contextlib.contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[io.IOBase]:
        file = _SummedFile(path)
        try:
            with file:
                yield file
        finally:
            # torch.save replaces the system's error with one about positions in its archive.
            if file.first_error is not None:
                raise file.first_error
        self.sums[path.name] = file.sums

    def rename(self, path: Any, new_path: Any) -> None:
        """The writer's last act, which would complete the checkpoint, is left to `commit`."""
        self.draft_metadata = path


class _KeptFiles(FileSystem):
    """A file that was checked stays open, so that another program's save cannot take it away."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack
        self._files: dict[str, io.IOBase] = {}

    def keep(self, path: Path) -> None:
        if path.name not in self._files:
            self._files[path.name] = self._stack.enter_context(path.open("rb"))

    @contextlib.contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[io.IOBase]:
        yield self._files[path.name]


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """By default this holds a pickled Path, which other versions of Python cannot load."""


class _Reader(dcp.FileSystemReader):
    def __init__(self, folder: Path, checked: Metadata) -> None:
        super().__init__(folder)
        self._checked = checked

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._checked


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self) -> None:
        super().__init__(
            flatten_state_dict=False, flatten_sharded_tensors=False, dedup_save_to_lowest_rank=True
        )

    def lookup_object(self, index: MetadataIndex) -> Any:
        chunk = chunk_at(self.state_dict[index.fqn], index.offset)
        return super().lookup_object(index) if chunk is None else chunk

    def transform_object(self, write_item: dcp.WriteItem, object: Any) -> Any:
        if isinstance(object, Pickled):
            return object.stream
        # The reader unpickles no subclass, and DLPack knows no lazy sign.
        values = object.detach().as_subclass(Tensor).resolve_conj().resolve_neg()
        if not values.is_contiguous():
            return values
        # The writer clones a tensor that is only part of its storage, and keeps all clones to the
        # end. Through DLPack a chunk gets a storage of its own size, over the same memory.
        return torch.from_dlpack(values)


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        chunk = chunk_at(self.state_dict[index.fqn], index.offset)
        return super().lookup_tensor(index) if chunk is None else chunk
