"""Moves a table that TorchRec has built onto huge pages."""

import mmap
import os

from torch import Tensor

from bagjit._extension._ops import ops

_LEAST_BYTES = 4 << 20  # that hold a whole huge page
_ENTRY_BYTES = 8  # of a page, in /proc/self/pagemap
# In the last byte of an entry.
_PRESENT, _FILE_OR_SHARED, _EXCLUSIVE = 1 << 7, 1 << 5, 1 << 0


def prefer_huge_pages(weight: Tensor) -> None:
    """Moving copies each page, so a table that a file or another process shares stays as it is."""
    if weight.nbytes >= _LEAST_BYTES and weight.is_contiguous() and _owns_its_pages(weight):
        ops.move_to_huge_pages(weight.detach())


def _owns_its_pages(weight: Tensor) -> bool:
    first, count = weight.data_ptr() // mmap.PAGESIZE + 1, weight.nbytes // mmap.PAGESIZE - 1
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as file:
            entries = os.pread(file.fileno(), count * _ENTRY_BYTES, first * _ENTRY_BYTES)
    except OSError:
        return False
    flags = set(entries[_ENTRY_BYTES - 1 :: _ENTRY_BYTES])
    kinds = {own & (_PRESENT | _FILE_OR_SHARED | _EXCLUSIVE) for own in flags}
    return kinds == {_PRESENT | _EXCLUSIVE}
