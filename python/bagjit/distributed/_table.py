"""One rank's rows of one table."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from bagjit._extension._ops import ops
from bagjit._gradients._terms import Shard
from bagjit._ids import _changes, _strays
from bagjit._ids._maps import IdMap, keys_of
from bagjit._ids._saving import SavesKeys
from bagjit._plan import NO_PADDING, POOLINGS, Feature
from bagjit._pytorch._arguments import padding_of
from bagjit._pytorch._packed_rows import keeping_types, stored_form
from bagjit._pytorch._torch_private import (
    has_gradient_hooks,
    has_hooks,
)
from bagjit.distributed._chunks import as_matrix, in_chunks
from bagjit.distributed._exchange import Exchange
from bagjit.distributed._plan import Layout
from bagjit.nn._members import BagTable
from bagjit.nn._plain import has_call_hooks, has_own_forward, has_weight_hooks
from bagjit.nn._quantized import QuantizedEmbeddingBag
from bagjit.nn._quantized_layout import require_layout

_VALUES_PER_SEED = 1 << 20


@dataclasses.dataclass(frozen=True)
class RowsOfTable(Shard):
    table_rows: int = 0
    is_split: bool = False  # more than one rank holds some of them
    is_spread: bool = False  # some rank lacks some of them


class TableShard(SavesKeys):
    """`weight` holds the rows `rows` of a table. On a rank that has none, it is empty."""

    weight: Tensor
    layout: Tensor  # of a quantized table's rows

    def __init__(self, table: BagTable, layout: Layout, exchange: Exchange) -> None:
        super().__init__()
        require_plain(table)
        _strays.require_no_strays(table)
        self.rows = layout.rows_of(exchange.rank)
        self.num_embeddings = layout.rows
        self.embedding_dim: int = table.embedding_dim
        self.mode: str = table.mode
        self.include_last_offset: bool = table.include_last_offset
        self.padding_idx: int | None = table.padding_idx
        if keys := keys_of(table):
            self.id_map = copy.deepcopy(keys)
            if isinstance(self.id_map, IdMap) and not self.rows:
                self.id_map._reset(torch.empty(0))
        elif self.padding_idx is not None:  # one that was assigned may count from the end
            self.padding_idx = padding_of(self.padding_idx, layout.rows)
        self.max_norm: float | None = getattr(table, "max_norm", None)
        self.norm_type: float = getattr(table, "norm_type", 2.0)
        self.sparse: bool = getattr(table, "sparse", False)
        self._layout = layout
        self._exchange = exchange
        self._packing: tuple[int, ...] = ()
        self._quantized_output: torch.dtype | None = None

        shape = len(self.rows), table.weight.shape[1]
        weight = torch.empty(shape, dtype=table.weight.dtype, device="cpu")
        ops.advise_huge_pages(weight)
        if isinstance(table, QuantizedEmbeddingBag):
            self._packing = table._code, table.embedding_dim
            self._quantized_output = table.output_dtype
            self._follows_casts = "output_dtype" not in table._given
            # A loader may read into the buffer.
            self._own_layout = table._layout(table._fp8_scale())
            self.register_buffer("weight", weight)
            self.register_buffer("layout", torch.tensor(self._own_layout, device="cpu"))
        else:
            self.weight = nn.Parameter(weight, table.weight.requires_grad)
        self._mark()
        self.train(table.training)

    def extra_repr(self) -> str:
        held = f"rows {self.rows.start} to {self.rows.stop} of {self.num_embeddings}"
        return f"{held}, {self.embedding_dim}, mode={self.mode!r}"

    def assign(self, ids: Tensor, vectors: Tensor) -> None:
        """As for a dynamic table. It acts on the rank that holds the rows, and on no other.

        Args:
            ids: Of any shape.
            vectors: One for each id.
        """
        if self.rows or not isinstance(keys_of(self), IdMap):
            _changes.assign(self, ids, vectors, self.padding_idx)

    def remove(self, ids: Tensor) -> None:
        """As for a dynamic table. It acts on the rank that holds the rows, and on no other.

        Args:
            ids: Of any shape.
        """
        if self.rows or not isinstance(keys_of(self), IdMap):
            _changes.remove(self, ids)

    def resize(self, capacity: int) -> NoReturn:
        raise NotImplementedError(
            "a sharded table cannot resize, since its plan depends on its size: save a checkpoint, "
            f"build the model with capacity={capacity}, shard it and load"
        )

    def __prepare_scriptable__(self) -> NoReturn:
        raise NotImplementedError(
            "torch.jit.script cannot compile a shard: load its checkpoint into a plain model"
        )

    @property
    def _loads_any_capacity(self) -> bool:  # type: ignore[override]
        return not self._packing

    @property
    def _output_dtype(self) -> torch.dtype:
        return self._quantized_output or self.weight.dtype

    @property
    def _tensors(self) -> list[Tensor]:
        return [self.weight, self.layout] if self._packing else [self.weight]

    @property
    def _feature(self) -> Feature:
        """How the kernels look up these rows."""
        padding, is_keyed = NO_PADDING, bool(keys_of(self))
        if not is_keyed and self.padding_idx is not None and self.padding_idx in self.rows:
            padding = self.padding_idx - self.rows.start
        feature = Feature(0, POOLINGS[self.mode], padding, translated=is_keyed)
        if not self._packing:
            return feature._replace(gradient=bool(self.sparse))
        return feature._replace(code=self._packing[0], width=self._packing[1], layout=1)

    def _mark(self) -> None:
        """Lets the fused optimizers round, clamp and take norms as for the whole table."""
        replicated = self._layout.replicated
        vars(self.weight)["_bagjit_shard"] = RowsOfTable(
            first_row=self.rows.start,
            all_reduce=None if replicated else self._exchange.all_reduce,
            clamped=replicated,
            clamps_in_backward=replicated or (self._layout.split and self.mode == "mean"),
            table_rows=self.num_embeddings,
            is_split=self._layout.split,
            is_spread=not replicated and self._exchange.size > 1,
        )

    def _seeds_needed(self) -> int:
        return -(-self.num_embeddings // rows_per_seed(self.embedding_dim))

    @torch.no_grad()
    def _draw(self, first_seed: int, fill: Callable[[Tensor], object] | None) -> None:
        """Each block of the table has its own seed, so that no value depends on the plan."""
        if self._packing:
            self.weight.zero_()
            return
        if keys := keys_of(self):
            keys._reset(self.weight)
            if fill is None:
                return
        step = rows_per_seed(self.embedding_dim)
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        room = torch.empty(min(step, self.num_embeddings), self.embedding_dim, dtype=dtype)
        with torch.random.fork_rng(devices=[]):
            for start in range(self.rows.start // step * step, self.rows.stop, step):
                block = room[: self.num_embeddings - start]
                torch.default_generator.manual_seed(first_seed + start // step)
                (fill or Tensor.normal_)(block)
                kept = block[max(0, self.rows.start - start) : self.rows.stop - start]
                self.weight[max(0, start - self.rows.start) :][: len(kept)] = kept
        if self._feature.padding_idx >= 0:
            self.weight[self._feature.padding_idx] = 0

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if self._packing and self._follows_casts:
            self._quantized_output = fn(torch.empty(0, dtype=self._quantized_output)).dtype
        packed = (self.weight, self.layout) if self._packing else ()
        return super()._apply(keeping_types(fn, packed), recurse)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._packing and "_own_layout" not in state:  # pickled by 0.1.0
            self._own_layout = self.layout.tolist()
            self._follows_casts = self._quantized_output == torch.float32
        if self._packing:  # up to 0.2.0 it held the scale, and none of the settings
            self._packing = self._own_layout[1], self.embedding_dim
        self._mark()
        _strays.watch(self)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        rows = stored_form(self.weight, self.embedding_dim) if self._packing else self.weight
        if not keep_vars:
            rows = in_chunks(rows, self.rows.start, self.num_embeddings)
        destination[prefix + "weight"] = rows
        if isinstance(keys_of(self), IdMap):
            ids = destination[prefix + "id_map"]
            destination[prefix + "id_map"] = in_chunks(ids if self.rows else ids[:0], 0, len(ids))

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        """Takes this rank's rows, or the whole table."""
        if self._packing:
            self._own_layout = require_layout(state, prefix, self._own_layout)
            if isinstance(rows := state.get(prefix + "weight"), Tensor):
                state[prefix + "weight"] = as_matrix(rows)
        if (
            isinstance(keys := keys_of(self), IdMap)
            and prefix + "id_map" in state
            and not self.rows
        ):
            state[prefix + "id_map"] = keys._tracker.state.tensor  # it stays empty
            if isinstance(rows := state.get(prefix + "weight"), Tensor):
                state[prefix + "weight"] = rows[:0]
        saved = state.get(prefix + "weight")
        if isinstance(saved, Tensor) and saved.shape[:1] == (self.num_embeddings,):
            state[prefix + "weight"] = saved[self.rows.start : self.rows.stop]
        elif (offsets := getattr(saved, "global_offsets", ())) and offsets[0][0] != self.rows.start:
            raise RuntimeError(
                f"{prefix}weight starts at row {offsets[0][0]}, and this rank's shard at row "
                f"{self.rows.start}: use bagjit.distributed.save and load"
            )
        super()._load_from_state_dict(state, prefix, *rest)
        self._mark()


def rows_per_seed(width: int) -> int:
    """In each of the blocks that a table on the meta device is drawn in."""
    return max(1, _VALUES_PER_SEED // max(1, width))


def require_plain(table: nn.Module) -> None:
    """No rank has the whole table, so none can call it."""
    name = type(table).__name__
    if has_own_forward(table):
        raise ValueError(f"a {name} has its own forward, which a sharded table cannot run")
    computed = parametrize.is_parametrized(table) or has_weight_hooks(table)
    if computed and any(parameter.requires_grad for parameter in table.parameters()):
        raise ValueError(
            f"a {name} is parametrized or pruned, which training its shards would ignore: "
            "make that permanent, or freeze the table"
        )
    if has_call_hooks(table) or (has_hooks(table) and not has_weight_hooks(table)):
        raise ValueError(
            f"a {name} has hooks, which its shards cannot run: put them on the collection"
        )
    if any(map(has_gradient_hooks, table.parameters())):
        raise ValueError(
            f"a {name}'s weight has gradient hooks, which its shards would lose: "
            "register them after sharding"
        )
