"""How rows follow their ids when a map frees some, or gets another capacity."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bagjit._extension._ops import ops
from bagjit._pytorch._torch_private import sparse_entries

_BYTES_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Moves:
    """The rows in use are always the first, so the last of them fill the gaps."""

    sources: Tensor  # ascending, as `targets` is
    targets: Tensor
    used_before: int
    used: int
    evicted: Tensor  # ids
    capacity_before: int
    capacity: int

    @property
    def resizes(self) -> bool:
        return self.capacity != self.capacity_before

    def changed_rows(self) -> tuple[Tensor, Tensor]:
        """Each row that its id has left, in ascending order, and the id's new row or -1."""
        rows = torch.cat([self.targets, torch.arange(self.used, self.used_before, device="cpu")])
        new_rows = torch.full_like(rows, -1)
        new_rows[self.sources + (len(self.targets) - self.used)] = self.targets
        return rows, new_rows

    def renumbered(self, rows: Tensor) -> Tensor:
        """With -1 for each that is free now."""
        old, new = self.changed_rows()
        unmoved = rows.where(rows < self.used, -1)
        if not len(old):
            return unmoved
        places = torch.searchsorted(old, rows.contiguous()).clamp_(max=len(old) - 1)
        return new[places].where(old[places] == rows, unmoved)

    def free_parts(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        """Of a tensor that has followed: the rows that were given up, and the new ones."""
        return tensor[self.used : self.used_before], tensor[self.capacity_before :]

    def room_for(self, tensor: Tensor) -> Tensor:
        """What `follow` writes to. It takes no memory until then."""
        if tensor.is_sparse or not self.resizes:
            return tensor
        with torch.inference_mode(tensor.is_inference()):
            room = torch.empty((self.capacity, *tensor.shape[1:]), dtype=tensor.dtype, device="cpu")
        ops.advise_huge_pages(room)
        return room

    def follow(self, tensor: Tensor, free_value: float = 0, room: Tensor | None = None) -> Tensor:
        """A dense tensor of the same capacity changes in place, with no new version."""
        if tensor.is_sparse:
            return self._follow_sparse(tensor)
        room = self.room_for(tensor) if room is None else room
        old, new = tensor.data, room.data
        if self.resizes:
            new[: self.capacity_before] = old[: self.capacity]
        count = max(1, _BYTES_AT_ONCE // max(1, old[0].nbytes))
        for first in range(0, len(self.sources), count):
            values = old.index_select(0, self.sources[first : first + count])
            new.index_copy_(0, self.targets[first : first + count], values)
        for part in self.free_parts(new):
            part.fill_(free_value)
        return room

    def _follow_sparse(self, tensor: Tensor) -> Tensor:
        indices, values = sparse_entries(tensor)
        rows = self.renumbered(indices[0])
        kept = rows >= 0
        indices = torch.cat([rows[None], indices[1:]])[:, kept]
        shape = self.capacity, *tensor.shape[1:]
        return torch.sparse_coo_tensor(indices, values[kept], shape, check_invariants=False)
