"""What a table costs each rank under a placement, if lookups fall evenly on its rows."""

import dataclasses
from collections.abc import Iterable

from bagjit.distributed._plan import Layout

_WORD = 4  # the bytes of an index, a bag's length, a winner or a count


@dataclasses.dataclass(frozen=True)
class Workload:
    """One table and what is asked of it."""

    rows: int
    width: int
    row_bytes: int  # with optimizer state
    mode: str
    trained: bool
    replicable: bool
    bag_lengths: tuple[float, ...]  # of each feature that uses the table
    batch_size: int  # of one rank
    output_bytes: int  # of one value of the output, or of its gradient
    sum_bytes: int  # of one value of a partial sum
    whole: bool = False  # it cannot be split by rows

    @property
    def memory(self) -> int:
        return self.rows * self.row_bytes

    @property
    def lookups(self) -> float:
        """In one rank's batch."""
        return self.batch_size * sum(self.bag_lengths)

    def shard_memory(self, shards: int) -> int:
        return -(-self.rows // shards) * self.row_bytes

    def sent_if_replicated(self, world_size: int) -> float:
        """By each rank, in a ring all-reduce of the gradient and a mark for each row."""
        summed = self.rows * (self.width + 1) * self.sum_bytes if self.trained else 0
        return 2 * summed * (world_size - 1) / world_size

    def sent_to_and_from(self, share: float, split: bool) -> tuple[float, float]:
        """Between one rank and another that holds `share` of the rows."""
        bags = self.batch_size * sum(
            min(length, 1) * (1 - (1 - share) ** max(length, 1)) if split else 1
            for length in self.bag_lengths
        )
        asked = _WORD * (self.lookups * share + bags)
        if self.trained:
            asked += bags * self.width * self.output_bytes
            asked += bags * _WORD if split and self.mode == "mean" else 0
        value = self.sum_bytes if split else self.output_bytes
        value += _WORD if split and self.mode == "max" else 0
        return asked, bags * self.width * value


class Loads:
    """Running totals for each rank."""

    def __init__(self, world_size: int) -> None:
        self.memory = [0] * world_size
        self.lookups = [0.0] * world_size
        self.work = [0.0] * world_size  # lookups weighed by their width

    def add(self, table: Workload, layout: Layout) -> None:
        batches = 1 if layout.replicated else len(self.memory)
        for rank, rows in layout.blocks():
            lookups = batches * table.lookups * len(rows) / max(1, table.rows)
            self.memory[rank] += len(rows) * table.row_bytes
            self.lookups[rank] += lookups
            self.work[rank] += lookups * table.width


def bytes_sent(tables: Iterable[tuple[Workload, Layout]], world_size: int) -> list[float]:
    """By each rank in a step."""
    by_all, by_rank = 0.0, [0.0] * world_size
    for table, layout in tables:
        if layout.replicated:
            by_all += table.sent_if_replicated(world_size)
            continue
        for rank, rows in layout.blocks():
            asked, replied = table.sent_to_and_from(len(rows) / max(1, table.rows), layout.split)
            by_all += asked
            by_rank[rank] += replied * (world_size - 1) - asked
    return [by_all + own for own in by_rank]
