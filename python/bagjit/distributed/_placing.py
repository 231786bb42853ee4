"""The search for placements that fit a budget and balance memory and lookups."""

from collections.abc import Sequence

from bagjit.distributed._costs import Loads, Workload
from bagjit.distributed._plan import Layout, Placement, in_units

_IMBALANCE = 1.1  # how far the fullest rank may exceed the mean before a table is split


class Placer:
    """Starts from whole tables, since splitting costs traffic, and splits one at a time."""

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

    def search(self) -> tuple[list[Placement], Loads]:
        wanted = [
            self.overrides.get(number) or self._first_choice(table)
            for number, table in enumerate(self.tables)
        ]
        fitting = None
        while True:
            placements, loads = self._assign(wanted)
            if max(loads.memory) <= self.budget:
                fitting = placements, loads
            number = self._table_to_split(placements, loads)
            if number is None:
                break
            wanted[number] = Placement("row_wise")
        if fitting is None:
            raise ValueError(self._why_nothing_fits(loads))
        return fitting

    def _first_choice(self, table: Workload) -> Placement:
        world_size = len(self.ranks)
        whole = sum(table.sent_to_and_from(1, split=False)) * (world_size - 1) / world_size
        small = table.rows <= table.batch_size * len(table.bag_lengths)
        cheaper = table.sent_if_replicated(world_size) < whole
        return Placement("replicated" if table.replicable and small and cheaper else "table_wise")

    def _size(self, number: int) -> tuple[float, float]:
        """A whole table's memory and work, as parts of one rank's fair share."""
        table = self.tables[number]
        work = len(self.ranks) * table.lookups * table.width
        return table.memory / self.fair_memory, work / self.fair_work

    def _assign(self, wanted: Sequence[Placement]) -> tuple[list[Placement], Loads]:
        """Chooses ranks: first for the tables that leave no choice, then from large to small."""

        def turn(number: int) -> tuple[bool, bool, float]:
            free = not wanted[number].ranks and wanted[number].sharding != "replicated"
            return free, wanted[number].sharding == "table_wise", -max(self._size(number))

        placements, loads = list(wanted), Loads(len(self.ranks))
        for number in sorted(range(len(wanted)), key=turn):
            table, sharding = self.tables[number], wanted[number].sharding
            if sharding == "replicated":
                ranks = self.ranks
            elif wanted[number].ranks:
                ranks = tuple(wanted[number].ranks)
            elif sharding == "row_wise":
                ranks = self._ranks_with_room(table, loads)
            else:
                ranks = (self._lightest_rank(number, loads),)
            layout = Layout.of(table.rows, Placement(sharding, ranks))
            placements[number] = Placement(sharding, layout.ranks)
            loads.add(table, layout)
        return placements, loads

    def _ranks_with_room(self, table: Workload, loads: Loads) -> tuple[int, ...]:
        emptiest = sorted(self.ranks, key=loads.memory.__getitem__)
        for count in range(min(len(emptiest), table.rows), 0, -1):
            block = -(-table.rows // count) * table.row_bytes
            if loads.memory[emptiest[count - 1]] + block <= self.budget:
                return tuple(sorted(emptiest[:count]))
        return self.ranks

    def _lightest_rank(self, number: int, loads: Loads) -> int:
        memory, work = self._size(number)

        def burden(rank: int) -> tuple[bool, float]:
            overflows = loads.memory[rank] + self.tables[number].memory > self.budget
            by_memory = memory * loads.memory[rank] / self.fair_memory
            return overflows, by_memory + work * loads.work[rank] / self.fair_work

        return min(self.ranks, key=burden)

    def _table_to_split(self, placements: Sequence[Placement], loads: Loads) -> int | None:
        """The largest whole table of the rank that is furthest over the budget or the mean."""
        over_budget = max(loads.memory) > self.budget
        kinds = ("table_wise", "replicated") if over_budget else ("table_wise",)
        excesses = [
            (max(load) * len(load) / max(1, sum(load)), measure, load.index(max(load)))
            for measure, load in enumerate(([*map(float, loads.memory)], loads.work))
        ]
        for excess, measure, rank in excesses[:1] if over_budget else sorted(excesses)[::-1]:
            candidates = [
                number
                for number, at in enumerate(placements)
                if at.sharding in kinds and rank in at.ranks and number not in self.overrides
            ]
            if candidates and (over_budget or excess > _IMBALANCE):
                # Of equal tables, the one with fewer lookups is cheaper to split.
                return max(candidates, key=lambda n: (self._size(n)[measure], -self._size(n)[1]))
        return None

    def _why_nothing_fits(self, loads: Loads) -> str:
        total, fullest = sum(table.memory for table in self.tables), max(loads.memory)
        start = f"no plan fits in {in_units(self.budget)} a rank on {len(self.ranks)} rank(s): "
        if total > self.budget * len(self.ranks):
            needed, even = -int(-total // self.budget), in_units(total / len(self.ranks))
            return start + (
                f"tables and optimizer state take {in_units(total)}, which needs at least "
                f"{needed} ranks, or {even} a rank"
            )
        cause = "with these overrides" if self.overrides else "even with every table split by rows"
        return start + f"{cause}, rank {loads.memory.index(fullest)} needs {in_units(fullest)}"
