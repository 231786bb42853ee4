"""Collective calls: many tensors in one all-to-all, and errors that every rank raises."""

import contextlib
import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from bagjit._pytorch._arguments import BadIndexError

_ALIGNMENT = 8  # so that bytes can be viewed as any type
# An error reaches the other ranks as the first of these that it is, or else as a RuntimeError.
_KINDS = (
    BadIndexError,
    FileNotFoundError,
    OSError,
    NotImplementedError,
    TypeError,
    ValueError,
    KeyError,
)


class Slot(NamedTuple):
    """A tensor that is expected from another rank."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def _padded(slot: Slot) -> int:
    return -(-slot.nbytes // _ALIGNMENT) * _ALIGNMENT


def _allocate(slots: Sequence[Sequence[Slot]]) -> tuple[Tensor, list[int], list[list[Tensor]]]:
    """One buffer, the bytes of it that belong to each rank, and a view for each slot."""
    sizes = [sum(map(_padded, of_rank)) for of_rank in slots]
    buffer = torch.empty(sum(sizes), dtype=torch.uint8)
    views: list[list[Tensor]] = [[] for _ in slots]
    start = 0
    for of_rank, views_of_rank in zip(slots, views, strict=True):
        for slot in of_rank:
            raw = buffer[start : start + slot.nbytes]
            views_of_rank.append(raw.view(slot.dtype).view(slot.shape))
            start += _padded(slot)
    return buffer, sizes, views


class Exchange:
    """The ranks of a process group, or one process alone if torch.distributed is not set up."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group
        self.rank = dist.get_rank(group) if dist.is_initialized() else 0
        self.size = dist.get_world_size(group) if dist.is_initialized() else 1
        if self.rank < 0:
            raise ValueError("this process is not a member of `group`")

    def __deepcopy__(self, memo: object) -> "Exchange":
        return self  # a process group cannot be copied

    def in_this_process(self) -> "Exchange":
        """An unpickled collection may be in another process than the one that built it."""
        return self if self.size == 1 else Exchange(self.group)

    def require_place_of(self, built: "Exchange") -> None:
        if (self.rank, self.size) != (built.rank, built.size):
            raise RuntimeError(
                f"this is rank {self.rank} of {self.size}, and the shards are those of "
                f"rank {built.rank} of {built.size}: use bagjit.distributed.save and load"
            )

    def all_to_all(
        self, outgoing: Sequence[Sequence[Tensor]], incoming: Sequence[Sequence[Slot]]
    ) -> list[Iterator[Tensor]]:
        """Sends outgoing[r] to rank r, and returns what each rank sent, in order.

        A rank's own tensors come back as they are, without a copy.
        """
        remote = [() if rank == self.rank else parts for rank, parts in enumerate(outgoing)]
        sent, sent_sizes, targets = _allocate(
            [[Slot(part.shape, part.dtype) for part in parts] for parts in remote]
        )
        for targets_of_rank, parts in zip(targets, remote, strict=True):
            for target, part in zip(targets_of_rank, parts, strict=True):
                target.copy_(part)
        received, received_sizes, arrived = _allocate(
            [() if rank == self.rank else slots for rank, slots in enumerate(incoming)]
        )
        if self.size > 1:
            dist.all_to_all_single(received, sent, received_sizes, sent_sizes, group=self.group)
        arrived[self.rank] = list(outgoing[self.rank])
        return [iter(parts) for parts in arrived]

    def swap_rows(self, rows: Sequence[Sequence[int]]) -> list[list[int]]:
        """Sends rows[r] to rank r. All rows have one length."""
        sent = torch.tensor(rows, dtype=torch.int64)
        slots = [[Slot(sent.shape[1:], sent.dtype)]] * self.size
        return [next(row).tolist() for row in self.all_to_all([[row] for row in sent], slots)]

    def gather_text(self, text: str) -> list[str]:
        """Every rank's text. Unlike all_gather_object, this needs neither NumPy nor pickle."""
        sent = torch.tensor(list(text.encode()), dtype=torch.uint8)
        sizes = self.swap_rows([[len(sent)]] * self.size)
        slots = [[Slot((size,), torch.uint8)] for (size,) in sizes]
        arrived = self.all_to_all([[sent]] * self.size, slots)
        return [bytes(next(parts).tolist()).decode() for parts in arrived]

    def first_to_differ(self, text: str) -> int:
        """The first rank whose text is not rank 0's, or 0 if all agree."""
        digests = self.gather_text(hashlib.sha256(text.encode()).hexdigest())
        return next((rank for rank, digest in enumerate(digests) if digest != digests[0]), 0)

    def all_reduce(self, tensor: Tensor, operation: str = "sum") -> None:
        """In place, by "sum" or "max"."""
        if self.size > 1:
            dist.all_reduce(tensor, getattr(dist.ReduceOp, operation.upper()), group=self.group)

    def copy_from_first(self, tensor: Tensor) -> None:
        if self.size > 1:
            dist.broadcast(tensor, group=self.group, group_src=0)

    def raise_together(self, error: Exception | None) -> None:
        """Raises on every rank the error of the first rank that has one."""
        report = ""
        if error is not None:
            kinds = [number for number, kind in enumerate(_KINDS) if isinstance(error, kind)]
            text = str(*error.args[:1]) if isinstance(error, KeyError) else str(error)  # unquoted
            report = json.dumps([kinds, text or repr(error)])
        for rank, text in enumerate(self.gather_text(report)):
            if text:
                kinds, message = json.loads(text)
                kind = _KINDS[kinds[0]] if kinds else RuntimeError
                raise kind(f"rank {rank}: {message}") from error

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Runs a block that makes no collective call. If it fails on one rank, it fails on all."""
        try:
            yield
        except Exception as error:
            self.raise_together(error)
        else:
            self.raise_together(None)
