"""Keeps on disk what a load overwrites or lets go of, since memory could not hold it twice."""

import contextlib
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.optim import Optimizer

from bagjit._pytorch._interrupts import without_interruption
from bagjit.distributed._chunks import CHUNK_BYTES, has_plain_values


class Spare:
    """Copies of tensors in one file, which has no name and is gone with the last of them."""

    def __init__(self, tensors: Sequence[Tensor], checkpoint: Path) -> None:
        self._places, size = [], 0
        for tensor in tensors:
            self._places.append((size, tensor.shape, tensor.dtype))
            size += -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        failures = []
        for folder in sorted([Path(tempfile.gettempdir()), checkpoint], key=_is_in_memory):
            try:
                self._pages = self._written(tensors, folder, max(size, 1))
                return
            except OSError as error:
                failures.append(f"{folder}: {error.strerror}")
        raise OSError(
            f"a load keeps up to {size} bytes of the model on disk until it is complete, and has "
            f"no room ({'; '.join(failures)}): set TMPDIR to a folder that has"
        )

    def _written(self, tensors: Sequence[Tensor], folder: Path, size: int) -> mmap.mmap:
        with tempfile.TemporaryFile(dir=folder) as file:
            for tensor, (offset, _, _) in zip(tensors, self._places, strict=True):
                for part in _parts(tensor.detach()):
                    values = part.cpu().resolve_conj().resolve_neg().contiguous()
                    data = values.view(-1).view(torch.uint8).numpy()
                    if data.max(initial=0):  # a new optimizer's state then takes no room
                        file.seek(offset)
                        file.write(data.data)
                    offset += data.nbytes
            file.truncate(size)
            return mmap.mmap(file.fileno(), size, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)

    def put_back(self, number: int, tensor: Tensor) -> Tensor:
        offset = self._places[number][0]
        for part in _parts(tensor.detach()):
            data = bytearray(self._pages[offset : offset + part.nbytes])
            part.copy_(torch.frombuffer(data, dtype=part.dtype).view(part.shape))
            self._pages.madvise(mmap.MADV_DONTNEED)
            offset += part.nbytes
        return tensor

    def copy_of(self, number: int) -> Tensor:
        _, shape, dtype = self._places[number]
        return self.put_back(number, torch.empty(shape, dtype=dtype, device="cpu"))


def _parts(tensor: Tensor) -> Sequence[Tensor]:
    if not tensor.numel():
        return ()
    rows = torch.atleast_1d(tensor)
    return torch.split(rows, max(1, CHUNK_BYTES // rows[0].nbytes))


def _is_in_memory(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        device = folder.stat().st_dev
        own = f" {os.major(device)}:{os.minor(device)} "
        mounts = Path("/proc/self/mountinfo").read_bytes().splitlines()
        return any(own.encode() in line and b" - tmpfs " in line for line in mounts)
    return False


@contextlib.contextmanager
def state_on_disk(
    optimizers: Sequence[Optimizer], bytes_left: int, checkpoint: Path
) -> Iterator[None]:
    """Takes the arrays past so many bytes from the optimizers, and gives them back on an error."""
    places = []
    for state in (state for each in optimizers for state in each.state.values()):
        for name in list(state) if isinstance(state, dict) else ():
            if _is_plain_array(state[name]) and state[name].nbytes > bytes_left:
                places.append((state, name))
            elif _is_plain_array(state[name]):
                bytes_left -= state[name].nbytes
    if not places:
        yield
        return
    spare = Spare([state[name] for state, name in places], checkpoint)
    # One that somebody else holds, such as another process or a wrapper, must stay the same.
    living = [weakref.ref(state[name]) for state, name in places]
    try:
        for state, name in places:
            state[name] = torch.empty_like(state[name])  # which takes no memory
        yield
    except BaseException:
        with without_interruption():
            for number, ((state, name), reference) in enumerate(zip(places, living, strict=True)):
                state[name] = spare.copy_of(number) if (own := reference()) is None else own
        raise


def _is_plain_array(value: object) -> bool:
    return type(value) is Tensor and has_plain_values(value) and value.is_cpu and value.ndim > 0
