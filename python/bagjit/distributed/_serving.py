"""The serving side of one table: the kernels' calls on the rows that this rank holds."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from bagjit._gradients._holders import group_by_id
from bagjit._ids._maps import keys_of
from bagjit._ids._translate import translated
from bagjit._operations._backward import gradients, ordinary_gradients, stand_in
from bagjit._operations._checks import renorm
from bagjit._operations._pool import run
from bagjit._plan import NO_POOLING, SPARSE, SUM, Feature, Form, Lookups, call_of
from bagjit._pytorch._torch_private import sparse_entries
from bagjit.distributed._asking import Bags
from bagjit.distributed._exchange import Exchange
from bagjit.distributed._table import TableShard


class Batch(NamedTuple):
    """A shard's lookups, and the gradient of their output."""

    lookups: Lookups
    grad: Tensor
    winners: Sequence[Tensor] = ()

    def call(
        self, tables: Sequence[Tensor], wanted: int
    ) -> tuple[str, list[Tensor], list[Tensor], list[bool]]:
        """The arguments of a backward, for the gradient of the tensor at `wanted`."""
        plan, tensors = call_of(tables, self.lookups, None)
        needed = [at == wanted % len(tensors) for at in range(len(tensors))]
        return plan, [*tensors, *self.winners], [self.grad], needed


def _batch_of_rows(table: TableShard, rows: Tensor, values: Tensor) -> Batch:
    feature = Feature(0, NO_POOLING, gradient=bool(table.sparse))
    return Batch(Lookups(rows, None, None, Form.FIXED, (feature,)), values)


class Service:
    """All requests of a step to one shard, run as one call.

    They come feature after feature and then rank after rank. That is the order of one process with
    the ranks' batches one after another, so a row's gradient is summed in the same order.
    """

    def __init__(self, table: TableShard, requests: Sequence[Bags]) -> None:
        self.table = table
        self._bags = [len(request.lengths) for request in requests]
        self._lookups = [len(request.indices) for request in requests]
        self._winners: Sequence[Tensor] = ()
        weights = None
        if given := [request.weights for request in requests if request.weights is not None]:
            weights = torch.cat(
                [given[0].new_ones(len(i)) if w is None else w for i, _, w in requests]
            )
        feature = table._feature
        if table._layout.split and table.mode == "mean":
            feature = feature._replace(pooling=SUM)  # only the asking rank knows the whole count
        indices = torch.cat([request.indices for request in requests])
        lengths = torch.cat([request.lengths for request in requests])
        self._call = Lookups(indices, lengths, weights, Form.LENGTHS, (feature,))

    def require_room(self, trains: bool) -> None:
        if keys_of(self.table):
            translated([self.table], [self.table.num_embeddings], self._call, trains, True)

    def pool(self, dtype: torch.dtype, trains: bool) -> list[list[Tensor]]:
        """For each request its pooled bags, and their winners if maxima are still to be joined."""
        table, call = self.table, self._call
        if keys_of(table):
            self._call = call = translated([table], [table.num_embeddings], call, trains)
        elif table.max_norm is not None:
            renorm(table.weight, *call[:2], call.form, table.max_norm, table.norm_type)
        output, *self._winners = run(
            *call_of([t.detach() for t in table._tensors], call, dtype, True)
        )
        results = [output, *self._winners] if table._layout.split else [output]
        return [list(reply) for reply in zip(*(r.split(self._bags) for r in results), strict=True)]

    def average(
        self, grads: Sequence[Tensor], divisors: Sequence[Tensor], ranks: int, dtype: torch.dtype
    ) -> Batch:
        """The batch for the mean of the ranks' losses, which DistributedDataParallel also takes."""
        grad = torch.empty(sum(self._bags), self.table.embedding_dim, dtype=dtype)
        for target, part in zip(grad.split(self._bags), grads, strict=True):
            # Dividing a 16-bit gradient in its own type would round it again.
            torch.div(part if part.dtype == dtype else target.copy_(part), ranks, out=target)
        # The optimizer's `clip` belongs before a mean's division, and before any sum.
        if divisors or self.table._layout.replicated:
            clip = (group_by_id(id(self.table.weight)) or {}).get("clip")
            if clip is not None:
                grad.clamp_(-clip, clip)
        if divisors:
            grad /= torch.cat(list(divisors))[:, None]
        return Batch(self._call, grad, self._winners)

    def grad_weights(self, grads: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """For each request. Like a dense layer's input, sample weights get no averaging."""
        call = self._call
        if call.sample_weights is None:
            return [torch.zeros(count, dtype=dtype) for count in self._lookups]
        batch = Batch(call, torch.cat(list(grads)))
        gradient = cast(Tensor, ordinary_gradients(*batch.call(self.table._tensors, -1))[-1])
        return list(gradient.split(self._lookups))


def sum_over_replicas(
    tables: Sequence[TableShard], batches: Sequence[Batch], exchange: Exchange, dtype: torch.dtype
) -> list[Batch]:
    """Each table's gradient from all ranks, in one all-reduce."""
    # A last column marks the rows that were looked up: the others, and their state, must not move.
    sizes = [table.num_embeddings * (table.embedding_dim + 1) for table in tables]
    buffer = torch.zeros(sum(sizes), dtype=dtype)
    sums = [
        part.view(table.num_embeddings, table.embedding_dim + 1)
        for table, part in zip(tables, buffer.split(sizes), strict=True)
    ]
    for table, batch, total in zip(tables, batches, sums, strict=True):
        features = (batch.lookups.features[0]._replace(gradient=SPARSE),)
        batch = batch._replace(lookups=batch.lookups._replace(features=features))
        found = ordinary_gradients(*batch.call([stand_in(total, table.weight.shape, dtype)], 0))
        (rows, *_), values = sparse_entries(cast(Tensor, found[0]))
        total[rows, :-1] = values
        total[rows, -1] = 1
    exchange.all_reduce(buffer)
    touched = [total[:, -1].nonzero()[:, 0] for total in sums]
    return [
        _batch_of_rows(table, rows, total[rows, :-1])
        for table, rows, total in zip(tables, touched, sums, strict=True)
    ]


def gradient_of(table: TableShard, batch: Batch | None) -> Tensor | None:
    """A rank with no rows gets an empty gradient, so that it takes part in norms across ranks."""
    if batch is None:
        batch = _batch_of_rows(
            table, torch.empty(0, dtype=torch.int64), torch.empty(table.weight.shape)
        )
    return gradients(*batch.call([table.weight], 0), deposits=False)[0]
