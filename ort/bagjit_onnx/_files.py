"""Reading and writing a model, with its external tensors a piece at a time."""

import math
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto

PIECE_BYTES = 8 << 20
_INLINE_BYTES = 1024  # shape inference reads such tensors
_ALIGNMENT = 4096  # lets ONNX Runtime map a tensor


def _tensors_in(message: Message) -> Iterator[TensorProto]:
    if isinstance(message, TensorProto):
        yield message
    elif not isinstance(message, onnx.ValueInfoProto):
        for field, value in message.ListFields():
            if field.message_type is not None:
                for part in [value] if isinstance(value, Message) else value:
                    yield from _tensors_in(part)


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def size_of(tensor: TensorProto) -> int:
    """In bytes."""
    if length := next((e.value for e in tensor.external_data if e.key == "length"), None):
        return int(length)
    return math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


class Source:
    """A model whose large external tensors stay in their files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.model = ModelProto.FromString(path.read_bytes())
        except DecodeError:
            self.model = ModelProto()
        if not self.model.HasField("graph"):
            raise ValueError(f"{path} is no ONNX model")
        external = list(filter(is_external, _tensors_in(self.model)))
        self.data_files = {self._place(tensor)[0] for tensor in external}
        for tensor in external:
            if (size := size_of(tensor)) <= _INLINE_BYTES:
                tensor.raw_data = b"".join(self.pieces(tensor, size))
                tensor.ClearField("external_data")
                tensor.ClearField("data_location")

    def _place(self, tensor: TensorProto) -> tuple[Path, int]:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        file = (self.path.parent / entries.get("location", "")).resolve()
        # A hub's cache links the model and its data into one other folder.
        folders = self.path.parent.resolve(), self.path.resolve().parent
        if not any(map(file.is_relative_to, folders)):
            raise ValueError(f"the data of {tensor.name!r} must be in the model's folder: {file}")
        return file, int(entries.get("offset", 0))

    def pieces(self, tensor: TensorProto, size: int, step: int = 0) -> Iterator[bytes]:
        """The first `size` bytes of an external tensor."""
        (file, offset), step = self._place(tensor), step or PIECE_BYTES
        with file.open("rb") as data:
            data.seek(offset)
            for start in range(0, size, step):
                piece = data.read(wanted := min(step, size - start))
                if len(piece) != wanted:
                    raise ValueError(f"{file} ends within {tensor.name!r}")
                yield piece

    def array(self, tensor: TensorProto) -> NDArray[np.generic]:
        if is_external(tensor):
            data = b"".join(self.pieces(tensor, size_of(tensor)))
            tensor = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
        return onnx.numpy_helper.to_array(tensor)

    def rows(self, table: TensorProto) -> Iterator[NDArray[np.float32]]:
        """A table of 16 or 32 bits a value, some rows at a time."""
        rows, width = table.dims
        stored = np.dtype("<f4" if table.data_type == TensorProto.FLOAT else "<u2")
        row_bytes = width * stored.itemsize
        size, step = rows * row_bytes, max(1, PIECE_BYTES // row_bytes) * row_bytes
        pieces: Iterable[bytes | memoryview]
        if is_external(table):
            pieces = self.pieces(table, size, step)
        else:
            listed = table.float_data or table.int32_data
            data = memoryview(table.raw_data or np.array(listed).astype(stored).tobytes())
            if len(data) != size:
                raise ValueError(f"{table.name!r} has {len(data)} bytes: must have {size}")
            pieces = (data[start : start + step] for start in range(0, size, step))
        for piece in pieces:
            values = np.frombuffer(piece, stored).reshape(-1, width)
            if table.data_type == TensorProto.BFLOAT16:
                values = (values.astype(np.uint32) << 16).view(np.float32)
            elif table.data_type == TensorProto.FLOAT16:
                values = values.view(np.float16)
            yield np.require(values, np.float32, "A")


@contextmanager
def _replacing(*paths: Path) -> Iterator[list[BinaryIO]]:
    """A model and then its data, if it has any. All are whole before any replaces a file."""
    partials = [path.with_name(f"bagjit-partial-{secrets.token_hex(8)}") for path in paths]
    try:
        with ExitStack() as stack:
            files: list[BinaryIO] = [stack.enter_context(own.open("xb")) for own in partials]
            for partial, path in zip(partials, paths, strict=True):
                if path.exists():
                    partial.chmod(path.stat().st_mode)
            yield files
            for file in files:
                file.flush()
                os.fsync(file.fileno())
        if len(paths) > 1:  # the earlier model would read the new data without an error
            paths[0].unlink(missing_ok=True)
        for partial, path in reversed(list(zip(partials, paths, strict=True))):
            partial.replace(path)
    finally:
        for partial in partials:
            partial.unlink(missing_ok=True)


def data_file_of(path: Path) -> Path:
    return path.with_name(path.name + ".data")


def require_other_files(source: Source, path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"{path} must be a file in a folder that exists")
    for file in path, data_file_of(path):
        if file.resolve() in {source.path.resolve(), *source.data_files}:
            raise ValueError(
                f"{file} is a part of the model that is being read: choose another OUT"
            )
        if file.exists() and not file.is_file():
            raise ValueError(f"{file} must be a regular file")


def save(source: Source, contents: Mapping[str, Iterable[bytes]], path: Path) -> tuple[Path, ...]:
    """Writes the source's model, with external data if it had any. Returns the files.

    `contents` has the bytes of the initializers that lack them.
    """
    model = source.model
    new = [tensor for tensor in model.graph.initializer if tensor.name in contents]
    paths = (path, data_file_of(path)) if source.data_files else (path,)
    with _replacing(*paths) as files:
        if not source.data_files:
            for tensor in new:
                tensor.raw_data = b"".join(contents[tensor.name])
        else:
            data = files[1]
            for tensor in filter(is_external, _tensors_in(model)):
                _append(tensor, source.pieces(tensor, size_of(tensor)), data, path)
            for tensor in new:
                _append(tensor, contents[tensor.name], data, path)
        files[0].write(model.SerializeToString())
    return paths


def _append(tensor: TensorProto, pieces: Iterable[bytes], data: BinaryIO, path: Path) -> None:
    data.write(bytes(-data.tell() % _ALIGNMENT))
    start = data.tell()
    data.writelines(pieces)
    place = {"location": data_file_of(path).name, "offset": start, "length": data.tell() - start}
    tensor.ClearField("external_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))
