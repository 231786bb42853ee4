"""A plan: where each table's rows live, and what that costs each rank."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Literal, get_args

Sharding = Literal["table_wise", "row_wise", "replicated"]


@dataclasses.dataclass(frozen=True)
class Placement:
    """How one table is sharded.

    Args:
        sharding: "table_wise", "row_wise" or "replicated".
        ranks: The one rank of a table-wise table, or the ranks that hold a row-wise table's blocks,
            in the order of the rows. Left empty, the planner chooses. A replicated table is on
            every rank.
    """

    sharding: Sharding
    ranks: Sequence[int] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "ranks", tuple(self.ranks))
        if self.sharding not in get_args(Sharding):
            raise ValueError(f"sharding = {self.sharding!r}: must be one of {get_args(Sharding)}")
        if len(set(self.ranks)) < len(self.ranks):
            raise ValueError(f"ranks = {self.ranks}: must not name a rank twice")
        if self.sharding == "table_wise" and len(self.ranks) > 1:
            raise ValueError(f"ranks = {self.ranks}: a table-wise table lives on one rank")


@dataclasses.dataclass(frozen=True)
class Layout:
    """The rows of one table that each rank holds."""

    rows: int
    ranks: tuple[int, ...]
    replicated: bool

    @classmethod
    def of(cls, rows: int, placement: Placement) -> "Layout":
        layout = cls(rows, tuple(placement.ranks), placement.sharding == "replicated")
        if layout.replicated:
            return layout
        needed = max(1, -(-rows // layout.block))  # a table may have fewer blocks than ranks
        return dataclasses.replace(layout, ranks=layout.ranks[:needed])

    @property
    def split(self) -> bool:
        return len(self.ranks) > 1 and not self.replicated

    @property
    def block(self) -> int:
        return max(1, -(-self.rows // len(self.ranks)) if self.split else self.rows)

    def rows_of(self, rank: int) -> range:
        if rank not in self.ranks:
            return range(0)
        return self._block_at(self.ranks.index(rank))

    def blocks(self) -> Iterator[tuple[int, range]]:
        return ((rank, self._block_at(position)) for position, rank in enumerate(self.ranks))

    def _block_at(self, position: int) -> range:
        first = position * self.block if self.split else 0
        return range(first, min(self.rows, first + self.block))


@dataclasses.dataclass(frozen=True)
class Plan:
    """What `plan` returns. Print it to see the placements and each rank's load."""

    shapes: tuple[tuple[int, int], ...]
    """The rows and width of each table."""
    placements: tuple[Placement, ...]
    memory: tuple[int, ...]
    """For each rank, the bytes of its tables and their optimizer state."""
    lookups: tuple[int, ...]
    """For each rank, the lookups that it is expected to serve in a step."""
    sent: tuple[int, ...]
    """For each rank, the bytes that it is expected to send in a training step."""

    @property
    def world_size(self) -> int:
        return len(self.memory)

    def __str__(self) -> str:
        lines = [f"{'table':>5} {'rows':>13} {'width':>6}  {'sharding':<10}  ranks"]
        for table, ((rows, width), at) in enumerate(zip(self.shapes, self.placements, strict=True)):
            everywhere = self.world_size > 1 and at.ranks == tuple(range(self.world_size))
            ranks = "all" if everywhere else ", ".join(map(str, at.ranks))
            lines.append(f"{table:>5} {rows:>13,} {width:>6}  {at.sharding:<10}  {ranks}")
        lines += ["", f"{'rank':>5} {'memory':>13} {'lookups/step':>14} {'sent/step':>12}"]
        loads = zip(self.memory, self.lookups, self.sent, strict=True)
        for rank, (memory, lookups, sent) in enumerate(loads):
            lines.append(f"{rank:>5} {in_units(memory):>13} {lookups:>14,} {in_units(sent):>12}")
        return "\n".join(lines)


def in_units(size: float) -> str:
    power = min(4, max(0, int(size).bit_length() - 1) // 10)
    return f"{size / 1024**power:.2f} {'KMGT'[power - 1]}iB" if power else f"{size:.0f} B"
