"""The ids that a table has evicted lately."""

import torch
from torch import Tensor

_MOST_LISTS = 1024
_MOST_IDS = 1 << 24  # for a table whose step never ends


class Evicted:
    """A list runs from the end of one step to the end of the next, and lasts until that begins."""

    def __init__(self) -> None:
        self._lists: list[Tensor] = []
        self._is_complete = False

    def begin(self) -> None:
        if self._is_complete:
            self._lists, self._is_complete = [], False

    def add(self, ids: Tensor) -> None:
        self.begin()
        if not self._lists or self._lists[-1] is not ids:  # an interrupted call repeats itself
            self._lists.append(ids)
        if len(self._lists) > _MOST_LISTS:
            self._lists = [self.ids()[-_MOST_IDS:]]

    def complete(self) -> None:
        self._is_complete = True

    def ids(self) -> Tensor:
        return torch.cat([torch.zeros(0, dtype=torch.int64, device="cpu"), *self._lists])
