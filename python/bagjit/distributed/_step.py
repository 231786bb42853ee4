"""One batch's round trips between the ranks.

Forward makes three all-to-all calls: sizes, requests and pooled replies. Backward makes one for the
gradients, an all-reduce for replicated tables, and one more if sample weights need gradients.
Every list of tensors between two ranks is in the order of the features.
"""

import enum
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bagjit._ids._maps import IdMap, keys_of
from bagjit._operations._pool import apply_pool
from bagjit.distributed._asking import Bags, Route, divisors, join_maxima, join_sums, route
from bagjit.distributed._exchange import Exchange, Slot
from bagjit.distributed._gradient import mark_after_backward
from bagjit.distributed._serving import Batch, Service, gradient_of, sum_over_replicas
from bagjit.distributed._table import TableShard

Features = Sequence[tuple[Tensor, Tensor, Tensor | None]]  # each has the fields of Bags
SplitBatch = Callable[[], tuple[Features, Tensor | None]]


class _Flag(enum.IntFlag):
    """What a rank tells the others about its call."""

    FAILED = enum.auto()
    HAS_BACKWARD = enum.auto()
    WEIGHTED = enum.auto()
    TRAINS_WEIGHTS = enum.auto()


class _Served(NamedTuple):
    """One rank's request to this one, for one feature."""

    feature: int
    rank: int
    bags: int
    lookups: int


class Step:
    """With `apart`, each feature has its own number of bags.

    The output is then flat: it holds each feature's [bags, width] block in turn.
    """

    def __init__(
        self,
        exchange: Exchange,
        tables: Sequence[TableShard],
        features: Sequence[int],
        output_dtype: torch.dtype,
        apart: bool = False,
    ) -> None:
        self._apart = apart
        self._exchange = exchange
        self._tables = tables
        self._features = features
        self._table_of = [tables[number] for number in features]
        self._widths = [table.embedding_dim for table in self._table_of]
        self._output_dtype = output_dtype
        is_double = torch.float64 in (output_dtype, *(table.weight.dtype for table in tables))
        self._sum_dtype = torch.float64 if is_double else torch.float32

        self._batch: list[Bags] = []  # by feature
        self._routes: list[dict[int, Route]] = []  # by feature and serving rank
        self._divisors: dict[int, Tensor] = {}  # of the means that this rank finishes
        self._winning_ranks: dict[int, Tensor] = {}  # of the maxima that this rank joins
        self._flags: list[_Flag] = []  # by rank
        self._needed: list[bool] = []  # by table: whether it gets a gradient
        self._trained_weights: int | None = None  # their count, if this rank's get a gradient
        self._served: list[_Served] = []
        self._services: dict[int, tuple[Service, list[_Served]]] = {}  # by table

    def run(self, split_batch: SplitBatch) -> Tensor:
        """`split_batch` gives the features and their flat sample weights.

        If it raises on any rank, all raise, and before any table is read.
        """
        weights = [table.weight for table in self._tables]
        flags, error = _Flag(0), None
        try:
            batch, sample_weights = split_batch()
            with torch.no_grad():
                self._route(batch)
            flags = _flags_of(weights, sample_weights)
        except Exception as caught:
            flags, error, self._routes = _Flag.FAILED, caught, [{} for _ in self._features]
        signatures = self._swap_sizes(flags)
        if any(_Flag.FAILED in flags for flags in self._flags):
            self._exchange.raise_together(error)
        has_backward = [_Flag.HAS_BACKWARD in flags for flags in self._flags]
        if len(set(has_backward)) > 1:
            raise RuntimeError(
                f"rank {has_backward.index(True)} needs gradients and rank "
                f"{has_backward.index(False)} does not: every rank must take part in backward"
            )
        for rank, signature in enumerate(signatures):
            if signature != signatures[0]:
                raise RuntimeError(
                    f"ranks 0 and {rank} differ in their tables' types or in which are frozen: "
                    "cast and freeze on every rank"
                )
        self._needed = [each.requires_grad for each in weights]
        if sample_weights is not None and sample_weights.requires_grad:
            self._trained_weights = len(sample_weights)
        with torch.no_grad():
            output = self._forward()
        given = (output,), sample_weights, *weights
        results: tuple[Tensor] = apply_pool(lambda grads: self._backward(*grads), *given)
        return results[0]

    def _forward(self) -> Tensor:
        requests, error = self._swap_requests(), None
        if any(isinstance(keys_of(table), IdMap) for table in self._tables):
            with self._exchange.together():  # so that no rank admits an id in a step that fails
                for service, _ in self._open_services(requests):
                    service.require_room(_Flag.HAS_BACKWARD in self._flags[0])
        try:
            replies = self._serve(requests)
        except Exception as caught:  # the others wait for replies, so they get blank ones
            slots = {s: self._reply_slots(s.feature, s.bags) for s in self._served}
            replies = {s: [torch.zeros(n, dtype=t) for n, t in slots[s]] for s in slots}
            error = caught
        del requests
        arrived = self._answer(
            replies.__getitem__,
            lambda feature, each: self._reply_slots(feature, len(each.request.lengths)),
            error,
        )

        output = torch.empty(self._shape(), dtype=self._output_dtype)
        for feature, block in enumerate(self.blocks(output)):
            block.copy_(self._join(feature, [arrived[rank] for rank in self._routes[feature]]))
        return output

    def _shape(self) -> list[int]:
        if self._apart:
            return [sum(self._block_sizes())]
        return [len(self._batch[0].lengths), sum(self._widths)]

    def blocks(self, output: Tensor) -> Sequence[Tensor]:
        """Each feature's part of the output, or of its gradient."""
        if not self._apart:
            return output.split_with_sizes(self._widths, dim=1)
        parts = zip(output.split(self._block_sizes()), self._batch, self._widths, strict=True)
        return [block.view(len(bags.lengths), width) for block, bags, width in parts]

    def _block_sizes(self) -> list[int]:
        return [len(b.lengths) * width for b, width in zip(self._batch, self._widths, strict=True)]

    @torch.autograd.function.once_differentiable
    def _backward(self, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        """The gradients of the sample weights and of the tables."""
        if grad_output is None:  # the other ranks wait for this one's
            grad_output = torch.zeros(self._shape(), dtype=self._output_dtype)
        needed = self._needed
        trains_weights = any(_Flag.TRAINS_WEIGHTS in flags for flags in self._flags)
        wanted = [
            is_needed or (trains_weights and table.mode == "sum")
            for table, is_needed in zip(self._tables, needed, strict=True)
        ]
        received = self._swap_gradients(grad_output, [wanted[n] for n in self._features])

        batches: dict[int, Batch] = {}
        for number, (service, served) in self._services.items():
            if needed[number]:
                grads = [received[each][0] for each in served]
                counts = [count for each in served for count in received[each][1:]]
                batches[number] = service.average(
                    grads, counts, self._exchange.size, self._sum_dtype
                )
        if copies := [number for number in batches if self._tables[number]._layout.replicated]:
            tables, own = [self._tables[n] for n in copies], [batches[n] for n in copies]
            sums = sum_over_replicas(tables, own, self._exchange, self._sum_dtype)
            batches.update(zip(copies, sums, strict=True))

        gradients = [self._grad_weights(received) if trains_weights else None]
        looked_up = set(self._features)
        for number, table in enumerate(self._tables):
            used = needed[number] and number in looked_up
            gradients.append(gradient_of(table, batches.pop(number, None)) if used else None)
        if self._exchange.size > 1:
            mark_after_backward(self._tables)
        return tuple(gradients)

    def _route(self, batch: Features) -> None:
        for feature, (table, (indices, lengths, weights)) in enumerate(
            zip(self._table_of, batch, strict=True)
        ):
            if weights is not None:
                weights = weights.to(self._sum_dtype) if table.mode == "sum" else None
            bags = Bags(indices.to(_index_dtype(table)), lengths.int(), weights)
            self._batch.append(bags)
            # max_norm applies to the padding row too, so then its owner must see the lookups.
            drop = table.padding_idx if table.max_norm is None else None
            self._routes.append(route(bags, table._layout, self._exchange.rank, drop))
            if _is_split(table, "mean"):
                self._divisors[feature] = divisors(bags, table.padding_idx)

    def _signature(self, flags: _Flag) -> int:
        """Of what decides the sizes of later exchanges, and can change after construction."""
        trains = _Flag.HAS_BACKWARD in flags
        trained = bytes(trains and table.weight.requires_grad for table in self._tables)
        return zlib.crc32(f"{self._output_dtype} {self._sum_dtype}".encode() + trained)

    def _swap_sizes(self, flags: _Flag) -> list[int]:
        """Returns each rank's signature."""
        # For each rank: the flags, each feature's bags and lookups (or -1), and the signature.
        blank = [flags.value, *[-1, -1] * len(self._features), self._signature(flags)]
        rows = [blank.copy() for _ in range(self._exchange.size)]
        for feature, routes in enumerate(self._routes):
            for rank, (request, _, _) in routes.items():
                rows[rank][1 + 2 * feature] = len(request.lengths)
                rows[rank][2 + 2 * feature] = len(request.indices)
        rows = self._exchange.swap_rows(rows)
        self._flags = [_Flag(row[0]) for row in rows]
        self._served = [
            _Served(feature, rank, row[1 + 2 * feature], row[2 + 2 * feature])
            for feature in range(len(self._features))
            for rank, row in enumerate(rows)
            if row[1 + 2 * feature] >= 0
        ]
        return [row[-1] for row in rows]

    def _ask(
        self, parts: Callable[[int, int], list[Tensor]], slots: Callable[[_Served], list[Slot]]
    ) -> dict[_Served, list[Tensor]]:
        """Sends parts(feature, rank) along each route."""
        outgoing: list[list[Tensor]] = [[] for _ in self._flags]
        incoming: list[list[Slot]] = [[] for _ in self._flags]
        for feature, routes in enumerate(self._routes):
            for rank in routes:
                outgoing[rank] += parts(feature, rank)
        expected = {served: slots(served) for served in self._served}
        for served, its_slots in expected.items():
            incoming[served.rank] += its_slots
        arrived = self._exchange.all_to_all(outgoing, incoming)
        return {s: list(itertools.islice(arrived[s.rank], len(expected[s]))) for s in expected}

    def _answer(
        self,
        parts: Callable[[_Served], list[Tensor]],
        slots: Callable[[int, Route], list[Slot]],
        error: Exception | None = None,
    ) -> list[Iterator[Tensor]]:
        """Sends parts(request) back along each route. If any rank has an error, all raise it."""
        failed = torch.tensor([error is not None])
        outgoing = [[failed] for _ in self._flags]
        incoming = [[Slot(failed.shape, failed.dtype)] for _ in self._flags]
        for served in self._served:
            outgoing[served.rank] += parts(served)
        for feature, routes in enumerate(self._routes):
            for rank, each in routes.items():
                incoming[rank] += slots(feature, each)
        arrived = self._exchange.all_to_all(outgoing, incoming)
        if sum(next(of_rank).item() for of_rank in arrived):
            self._exchange.raise_together(error)
        return arrived

    def _swap_requests(self) -> dict[_Served, list[Tensor]]:
        def parts(feature: int, rank: int) -> list[Tensor]:
            return [part for part in self._routes[feature][rank].request if part is not None]

        def slots(served: _Served) -> list[Slot]:
            table = self._table_of[served.feature]
            result = [
                Slot((served.lookups,), _index_dtype(table)),
                Slot((served.bags,), torch.int32),
            ]
            if table.mode == "sum" and _Flag.WEIGHTED in self._flags[served.rank]:
                result.append(Slot((served.lookups,), self._sum_dtype))
            return result

        return self._ask(parts, slots)

    def _open_services(
        self, requests: dict[_Served, list[Tensor]]
    ) -> Iterable[tuple[Service, list[_Served]]]:
        by_table: dict[int, list[_Served]] = {}
        for served in self._served:
            by_table.setdefault(self._features[served.feature], []).append(served)
        for number, of_table in by_table.items():
            if number not in self._services:
                bags = [Bags(*requests[each]) for each in of_table]
                self._services[number] = Service(self._tables[number], bags), of_table
        return self._services.values()

    def _serve(self, requests: dict[_Served, list[Tensor]]) -> dict[_Served, list[Tensor]]:
        replies: dict[_Served, list[Tensor]] = {}
        trains = _Flag.HAS_BACKWARD in self._flags[0]
        for service, of_table in self._open_services(requests):
            pooled = service.pool(self._reply_dtype(service.table), trains)
            replies.update(zip(of_table, pooled, strict=True))
        return replies

    def _reply_dtype(self, table: TableShard) -> torch.dtype:
        """A finished bag is rounded where it is pooled; a partial one is not rounded at all."""
        return self._sum_dtype if table._layout.split else self._output_dtype

    def _reply_slots(self, feature: int, bags: int) -> list[Slot]:
        table = self._table_of[feature]
        shape = bags, table.embedding_dim
        winners = [Slot(shape, torch.int32)] if _is_split(table, "max") else []
        return [Slot(shape, self._reply_dtype(table)), *winners]

    def _join(self, feature: int, sources: Sequence[Iterator[Tensor]]) -> Tensor:
        table, bags, routes = self._table_of[feature], self._batch[feature], self._routes[feature]
        if not table._layout.split:
            return next(sources[0])
        if table.mode == "max":
            replies = [(next(source), next(source)) for source in sources]
            maxima, self._winning_ranks[feature] = join_maxima(bags, table._layout, routes, replies)
            return maxima
        total = join_sums(routes, [next(source) for source in sources], len(bags.lengths))
        return total.div_(self._divisors[feature][:, None]) if table.mode == "mean" else total

    def _swap_gradients(
        self, grad_output: Tensor, wanted: Sequence[bool]
    ) -> dict[_Served, list[Tensor]]:
        """Each request's gradient, and with it the divisors of a mean."""
        columns = self.blocks(grad_output)

        def parts(feature: int, rank: int) -> list[Tensor]:
            if not wanted[feature]:
                return []
            bags = self._routes[feature][rank].bags
            grad = columns[feature][bags]
            if feature in self._winning_ranks:
                grad = grad.where(self._winning_ranks[feature][bags] == rank, 0)
            return [grad, self._divisors[feature][bags]] if feature in self._divisors else [grad]

        def slots(served: _Served) -> list[Slot]:
            table = self._table_of[served.feature]
            grad = Slot((served.bags, table.embedding_dim), self._output_dtype)
            counts = [Slot((served.bags,), torch.int32)] if _is_split(table, "mean") else []
            return [grad, *counts] if wanted[served.feature] else []

        return self._ask(parts, slots)

    def _grad_weights(self, received: dict[_Served, list[Tensor]]) -> Tensor | None:
        replies: dict[_Served, list[Tensor]] = {served: [] for served in self._served}
        for service, served in self._services.values():
            if service.table.mode == "sum":
                grads = service.grad_weights([received[s][0] for s in served], self._sum_dtype)
                replies.update((each, [grad]) for each, grad in zip(served, grads, strict=True))

        def slots(feature: int, each: Route) -> list[Slot]:
            is_sum = self._table_of[feature].mode == "sum"
            return [Slot(each.request.indices.shape, self._sum_dtype)] if is_sum else []

        arrived = self._answer(replies.__getitem__, slots)
        result = [torch.zeros(len(bags.indices), dtype=self._sum_dtype) for bags in self._batch]
        for table, routes, grad in zip(self._table_of, self._routes, result, strict=True):
            for rank, each in routes.items() if table.mode == "sum" else ():
                grad[each.positions] = next(arrived[rank])
        if self._trained_weights is None:
            return None
        outside_bags = self._trained_weights - sum(map(len, result))
        return torch.cat([*result, torch.zeros(outside_bags, dtype=self._sum_dtype)])


def _flags_of(tables: Sequence[Tensor], sample_weights: Tensor | None) -> _Flag:
    flags = _Flag(0) if sample_weights is None else _Flag.WEIGHTED
    if torch.is_grad_enabled():
        if sample_weights is not None and sample_weights.requires_grad:
            flags |= _Flag.TRAINS_WEIGHTS | _Flag.HAS_BACKWARD
        if any(table.requires_grad for table in tables):
            flags |= _Flag.HAS_BACKWARD
    return flags


def _is_split(table: TableShard, mode: str) -> bool:
    return table._layout.split and table.mode == mode


def _index_dtype(table: TableShard) -> torch.dtype:
    return torch.int32 if table.num_embeddings < 2**31 and not keys_of(table) else torch.int64
