"""Rows that reach a file by another way than from their module's weight."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Source(NamedTuple):
    read_rows: Callable[[int, int], Tensor]  # from a first row and a count
    ids: Tensor | None = None  # of the first rows
    default_row: bool = False  # an id that has no row reads the last one
