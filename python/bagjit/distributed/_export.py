"""Lets the first rank write a model file, while the others send it the rows that it asks for."""

from collections.abc import Callable, Mapping
from typing import cast

import torch
from torch import Tensor, nn

from bagjit._ids._maps import IdMap, keys_of
from bagjit._ids._strays import require_no_strays
from bagjit.distributed._exchange import Exchange, Slot
from bagjit.distributed._table import TableShard
from bagjit.nn._float_source import served_weight
from bagjit.nn._quantized import QuantizedEmbeddingBag
from bagjit.nn._quantized_layout import format_of, scale_in

_ROWS, _IDS, _DONE = range(3)


class ShardedExport:
    """Every rank makes one and calls `run`. Only the writer calls the rest."""

    def __init__(self, found: Mapping[nn.Module, str]) -> None:
        shards = cast(Mapping[TableShard, str], found)
        self._shards = list(shards)
        self._exchange = exchange = _exchange_of(shards)
        described = [(path, shard._layout, shard.weight.dtype) for shard, path in shards.items()]
        if rank := exchange.first_to_differ(repr(described)):
            raise ValueError(f"ranks 0 and {rank} would save different sharded tables")
        with exchange.together():
            for shard in shards:
                require_no_strays(shard)

    @property
    def whole_tables(self) -> dict[nn.Module, nn.Module]:
        return {shard: _whole_table_like(shard) for shard in self._shards}

    def run(self, write: Callable[[], tuple[int, int]]) -> tuple[int, int]:
        """Returns on every rank what `write` does on the first, or raises its error there."""
        result, failure = None, None
        if self._exchange.rank == 0:
            try:
                result = write()
            except _LostRankError as lost:
                raise lost.cause from None  # no collective call can follow
            except Exception as error:
                failure = error
            self._agree_on(_DONE)
        else:
            while (request := self._agree_on(_DONE))[0] != _DONE:
                self._answer(*request)
        self._exchange.raise_together(failure)
        version, rows = self._exchange.gather_text("{} {}".format(*result or (0, 0)))[0].split()
        return int(version), int(rows)

    def rows(self, shard: nn.Module, first: int, count: int) -> Tensor:
        return self._ask(_ROWS, shard, first, count)

    def ids(self, shard: nn.Module) -> Tensor | None:
        return self._ask(_IDS, shard, 0, 0) if isinstance(keys_of(shard), IdMap) else None

    def _ask(self, what: int, shard: nn.Module, first: int, count: int) -> Tensor:
        try:
            request = self._agree_on(
                what, self._shards.index(cast(TableShard, shard)), first, count
            )
            return torch.cat(self._answer(*request))
        except RuntimeError as error:
            raise _LostRankError(error) from None

    def _agree_on(self, what: int, table: int = 0, first: int = 0, count: int = 0) -> list[int]:
        request = torch.tensor([what, table, first, count], device="cpu")
        self._exchange.copy_from_first(request)
        return request.tolist()

    def _answer(self, what: int, table: int, first: int, count: int) -> list[Tensor]:
        """The writer gets the parts in their order."""
        shard, exchange = self._shards[table], self._exchange
        layout = shard._layout
        slots: dict[int, Slot] = {}
        if what == _IDS:
            keys = keys_of(shard)
            assert isinstance(keys, IdMap)
            own, holder = keys.ids(), layout.ranks[0]
            used = exchange.swap_rows([[len(own)]] * exchange.size)[holder][0]
            slots[holder] = Slot((used,), own.dtype)
        else:
            own = _served_rows(shard, first, first + count)
            for rank, block in [(0, range(layout.rows))] if layout.replicated else layout.blocks():
                if (length := min(block.stop, first + count) - max(block.start, first)) > 0:
                    slots[rank] = Slot((length, own.shape[1]), own.dtype)
        ranks, is_writer = range(exchange.size), exchange.rank == 0
        sent = [[own] if rank == 0 and exchange.rank in slots else [] for rank in ranks]
        expected = [[slots[rank]] if is_writer and rank in slots else [] for rank in ranks]
        arrived = exchange.all_to_all(sent, expected)
        return [next(arrived[rank]) for rank in slots] if is_writer else []


class _LostRankError(Exception):
    def __init__(self, cause: RuntimeError) -> None:
        self.cause = cause


def _exchange_of(shards: Mapping[TableShard, str]) -> Exchange:
    (first, first_path), *_ = shards.items()
    built = first._exchange
    for shard, path in shards.items():
        if (shard._exchange.group, shard._exchange.size) != (built.group, built.size):
            raise ValueError(
                f"{first_path} and {path} are sharded over different groups: save them apart, "
                "with leave_out"
            )
    exchange = built.in_this_process()
    with exchange.together():
        exchange.require_place_of(built)
    return exchange


def _served_rows(shard: TableShard, first: int, end: int) -> Tensor:
    """This rank's part of a range."""
    start = shard.rows.start
    rows = shard.weight.detach()[max(first - start, 0) : max(end - start, 0)]
    if shard.max_norm is None:
        return rows
    capped = nn.Embedding.from_pretrained(rows, max_norm=shard.max_norm, norm_type=shard.norm_type)
    return served_weight(capped, packs=False)


def _whole_table_like(shard: TableShard) -> nn.Module:
    """On the meta device, with the settings of the table that was sharded."""
    weight = shard.weight.new_empty(shard.num_embeddings, shard.weight.shape[1], device="meta")
    table: nn.Module
    if shard._packing:
        format, scale = format_of(shard._packing[0]), scale_in(shard.layout.tolist())
        table = QuantizedEmbeddingBag.from_packed(weight, format, shard.embedding_dim, scale=scale)
    else:
        table = nn.EmbeddingBag.from_pretrained(weight)
    for name in "id_map", "mode", "include_last_offset", "padding_idx":
        if name in vars(shard):
            setattr(table, name, getattr(shard, name))
    return table
