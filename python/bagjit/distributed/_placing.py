"""The search for placements that fit a budget and balance memory and lookups."""

import heapq
import itertools
import math
from collections.abc import Sequence

from bagjit.distributed._costs import Loads, Workload
from bagjit.distributed._plan import Layout, Placement, in_units

_IMBALANCE = 1.1  # how far a rank may exceed the mean before one of its tables is cut finer
_REJOINED = 16  # each try places all tables anew
_CAREFUL_ROUNDS = 32  # that cut one table a rank; each later round cuts twice as many as the last
_REPLICATED = 0  # in place of a number of shards
_WORK = 1  # its place in a (memory, work) pair


def _limit(totals: Sequence[float]) -> float:
    return _IMBALANCE * sum(totals) / len(totals)


class Placer:
    """Each shard of a table adds to the traffic, so tables are cut no finer than balance needs."""

    def __init__(
        self,
        tables: Sequence[Workload],
        world_size: int,
        budget: float,
        overrides: dict[int, Placement],
    ) -> None:
        self.tables = tables
        self.ranks = tuple(range(world_size))
        self.budget = budget
        self.overrides = overrides
        self.fair_memory = max(1, sum(table.memory for table in tables) / world_size)
        self.fair_work = max(1, sum(table.lookups * table.width for table in tables))
        # Each whole table's memory and work, as parts of one rank's fair share.
        self.sizes = [
            (t.memory / self.fair_memory, world_size * t.lookups * t.width / self.fair_work)
            for t in tables
        ]
        self.shards = [self._first_choice(number) for number in range(len(tables))]

    def search(self) -> tuple[list[Placement], Loads]:
        if (total := sum(table.memory for table in self.tables)) > self.budget * len(self.ranks):
            needed, even = -int(-total // self.budget), in_units(total / len(self.ranks))
            raise self._nothing_fits(
                f"tables and optimizer state take {in_units(total)}, which needs at least "
                f"{needed} ranks, or {even} a rank"
            )
        fitting = None
        for late in itertools.count(-_CAREFUL_ROUNDS):
            placements, loads = self._assign()
            if max(loads.memory) <= self.budget:
                fitting = placements, loads
            too_coarse = self._tables_to_cut(placements, loads, 2 ** max(0, late))
            if not too_coarse:
                break
            for number in too_coarse:
                self.shards[number] = self._possible(number, 2 * self.shards[number])
        if fitting is None:
            fullest = max(loads.memory)
            how = (
                "with these overrides" if self.overrides else "even with every table split by rows"
            )
            if any(table.whole for table in self.tables):
                how = "with each table that is keyed by raw ids whole on a rank"
            raise self._nothing_fits(
                f"{how}, rank {loads.memory.index(fullest)} needs {in_units(fullest)}"
            )
        return self._rejoin() or fitting

    def _rejoin(self) -> tuple[list[Placement], Loads] | None:
        """Later cuts can make an earlier one needless. Tries the tables with the most traffic."""
        cut = [n for n, count in enumerate(self.shards) if count > 1 and n not in self.overrides]
        best = None
        for number in heapq.nlargest(_REJOINED, cut, key=lambda n: self.sizes[n][_WORK]):
            while (before := self.shards[number]) > 1:
                self.shards[number] = before // 2
                placements, loads = self._assign()
                even = all(max(total) <= _limit(total) for total in (loads.memory, loads.work))
                if not even or max(loads.memory) > self.budget:
                    self.shards[number] = before
                    break
                best = placements, loads
        return best

    def _possible(self, number: int, shards: int) -> int:
        table = self.tables[number]
        return 1 if table.whole else max(1, min(shards, len(self.ranks), table.rows))

    def _first_choice(self, number: int) -> int:
        table, world_size = self.tables[number], len(self.ranks)
        if override := self.overrides.get(number):
            row_wise = len(override.ranks) or world_size
            return {"replicated": _REPLICATED, "table_wise": 1}.get(override.sharding, row_wise)
        whole = sum(table.sent_to_and_from(1, split=False)) * (world_size - 1) / world_size
        small = table.rows <= table.batch_size * len(table.bag_lengths)
        if table.replicable and small and table.sent_if_replicated(world_size) < whole:
            return _REPLICATED
        needed = max(max(self.sizes[number]) / _IMBALANCE, table.memory / self.budget)
        return self._possible(number, math.ceil(needed))

    def _assign(self) -> tuple[list[Placement], Loads]:
        """Chooses ranks: first for the tables that leave no choice, then from large shards down."""

        def turn(number: int) -> tuple[int, float]:
            shards = self.shards[number]
            if shards == _REPLICATED or (number in self.overrides and self.overrides[number].ranks):
                return 0, 0
            return 1 if shards == len(self.ranks) else 2, -max(self.sizes[number]) / shards

        placements, loads = {}, Loads(len(self.ranks))
        for number in sorted(range(len(self.tables)), key=turn):
            table, shards = self.tables[number], self.shards[number]
            wanted = self.overrides.get(number) or Placement(
                "row_wise" if shards > 1 else "table_wise" if shards else "replicated"
            )
            if shards == _REPLICATED:
                ranks = self.ranks
            elif wanted.ranks:
                ranks = tuple(wanted.ranks)
            elif shards == len(self.ranks):
                ranks = self._ranks_with_room(table, loads)
            else:
                ranks = self._lightest_ranks(number, loads)
            layout = Layout.of(table.rows, Placement(wanted.sharding, ranks))
            placements[number] = Placement(wanted.sharding, layout.ranks)
            loads.add(table, layout)
        return [placements[number] for number in range(len(self.tables))], loads

    def _ranks_with_room(self, table: Workload, loads: Loads) -> tuple[int, ...]:
        emptiest = sorted(self.ranks, key=loads.memory.__getitem__)
        for count in range(min(len(emptiest), table.rows), 0, -1):
            if loads.memory[emptiest[count - 1]] + table.shard_memory(count) <= self.budget:
                return tuple(sorted(emptiest[:count]))
        return self.ranks

    def _lightest_ranks(self, number: int, loads: Loads) -> tuple[int, ...]:
        """Those with the least of what this table needs most."""
        memory, work = self.sizes[number]
        memory, work = memory / self.fair_memory, work / self.fair_work
        room = self.budget - self.tables[number].shard_memory(self.shards[number])
        burdens = [
            (held > room, memory * held + work * busy, rank)
            for rank, held, busy in zip(self.ranks, loads.memory, loads.work, strict=True)
        ]
        return tuple(sorted(rank for *_, rank in heapq.nsmallest(self.shards[number], burdens)))

    def _tables_to_cut(self, placements: Sequence[Placement], loads: Loads, count: int) -> set[int]:
        """Those of the largest shards on each rank that is over the budget, or else the limit."""
        over_budget = max(loads.memory) > self.budget
        cuttable: list[list[int]] = [[] for _ in self.ranks]
        for number, (shards, at) in enumerate(zip(self.shards, placements, strict=True)):
            finer = self._possible(number, 2 * shards) > shards
            if finer and number not in self.overrides and (over_budget or shards != _REPLICATED):
                for rank in at.ranks:
                    cuttable[rank].append(number)

        def largest(numbers: list[int], measure: int) -> list[int]:
            # Of equal shards, that of the table with fewer lookups is cheaper to cut.
            return heapq.nlargest(
                count,
                numbers,
                key=lambda n: (
                    self.sizes[n][measure] / (self.shards[n] or 1),
                    -self.sizes[n][_WORK],
                ),
            )

        totals: Sequence[Sequence[float]] = loads.memory, loads.work
        for measure, limit in enumerate([self.budget] if over_budget else map(_limit, totals)):
            overloaded = [cuttable[rank] for rank in self.ranks if totals[measure][rank] > limit]
            if chosen := {n for numbers in overloaded for n in largest(numbers, measure)}:
                return chosen
        return set()

    def _nothing_fits(self, cause: str) -> ValueError:
        room = f"{in_units(self.budget)} a rank on {len(self.ranks)} rank(s)"
        return ValueError(f"no plan fits in {room}: {cause}")
