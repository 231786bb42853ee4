"""The sharded collection, and DistributedDataParallel around a model that has one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.compiler import is_exporting
from torch.nn.parallel import DistributedDataParallel

from bagjit._extension._ops import ops
from bagjit._ids import _strays
from bagjit._ids._maps import hash_settings, keys_of
from bagjit._operations._checks import check_lookups
from bagjit._plan import Form, Lookups
from bagjit._pytorch._captured import is_capturing
from bagjit._pytorch._packed_rows import table_of
from bagjit._pytorch._torch_private import never_compiled, running_data_parallel
from bagjit.distributed import _planner, _sources
from bagjit.distributed._asking import Bags
from bagjit.distributed._exchange import Exchange
from bagjit.distributed._optimizers import watch_optimizers
from bagjit.distributed._plan import Layout, Plan
from bagjit.distributed._step import Features, SplitBatch, Step
from bagjit.distributed._table import TableShard
from bagjit.nn import EmbeddingBagCollection
from bagjit.nn._collection import Arrays
from bagjit.nn._layouts import NO_LIMIT, Given, lookups_of
from bagjit.nn._members import BagTable, Member, promoted
from bagjit.nn._names import in_order
from bagjit.nn._plain import copy_hooks, has_own_forward, known_forwards
from bagjit.nn._table_names import FAULTS


class ShardedEmbeddingBagCollection(EmbeddingBagCollection):
    """An EmbeddingBagCollection whose tables are spread over the ranks of a gloo process group.

    Every rank must construct it, call it and run its backward at the same points. Each builds only
    its own rows: `tables[i].weight` holds the rows `tables[i].rows`, and may be empty.

    Args:
        collection: Its rows are copied, and replicas take rank 0's. Those of a table on the meta
            device are drawn instead, with values that depend on rank 0's seed and not on the plan.
        plan: From `bagjit.distributed.plan`, whose defaults give the default.
        group: The process group, if it is not the default one.
        init: `init(table, block)` fills a block of rows of the meta table at that position, from
            PyTorch's default generator. The default is N(0, 1), and the padding row is zero. It is
            refused if no table is on the meta device.
    """

    def __init__(
        self,
        collection: EmbeddingBagCollection,
        plan: Plan | None = None,
        *,
        group: dist.ProcessGroup | None = None,
        init: Callable[[int, Tensor], object] | None = None,
    ) -> None:
        exchange = Exchange(group)
        with exchange.together():
            plan = plan or _planner.plan(collection, exchange.size)
            _check_plan(plan, collection, exchange.size)
            if has_own_forward(collection):
                raise ValueError(
                    f"collection, a {type(collection).__name__}, has its own forward, which the "
                    "sharded one would not run: call the sharded collection from your forward"
                )
            tables = _planner.tables_of(collection)
            if init and not any(t.weight.is_meta and t.weight.is_floating_point() for t in tables):
                raise ValueError("init would be unused: no float table is on the meta device")
            super().__init__(
                collection.tables,
                collection.features,
                output_dtype=collection.output_dtype,
                skip_bad_indices=collection.skip_bad_indices,
            )
        _check_agreement(plan, collection, exchange)
        self.plan, self.feature_names = plan, collection.feature_names
        self._exchange = exchange

        seed = torch.randint(2**31, (), device="cpu")
        exchange.copy_from_first(seed)
        id_seeds = torch.tensor([k.seed if (k := keys_of(t)) else 0 for t in tables], device="cpu")
        if any(map(keys_of, tables)):
            exchange.copy_from_first(id_seeds)
        with exchange.together(), torch.device("cpu"):
            for position, shard in enumerate(
                self._build(tables, int(seed), id_seeds.tolist(), init)
            ):
                self.tables[position] = shard
        for shard in self._shards:
            if shard._layout.replicated:
                exchange.copy_from_first(shard.weight.detach())
        copy_hooks(collection, self)
        watch_optimizers()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        watch_optimizers()

    def forward(
        self,
        indices: Tensor | Sequence[Tensor] | dict[str, Tensor],
        offsets: Arrays | None = None,
        per_sample_weights: Arrays | None = None,
        *,
        lengths: Arrays | None = None,
        skipped: Tensor | None = None,
        shared: object = None,
    ) -> Tensor:
        """Takes this rank's batch, of any size, and returns what the plain collection would.

        Bad input on one rank raises the same error on all, and changes nothing.

        The arguments are those of `EmbeddingBagCollection.forward`, but `shared` is refused.
        """
        if shared is not None:
            raise NotImplementedError("shared: a sharded collection takes a bag for each sample")
        given = list(indices.values()) if isinstance(indices, dict) else indices
        self._refuse_capture(given[0] if isinstance(given, list | tuple) and given else given)
        output: Tensor = self._exchanged(
            (indices, offsets, lengths, per_sample_weights, None), skipped
        )
        return output

    @staticmethod
    def _refuse_capture(input: object) -> None:
        if is_capturing(input) or is_exporting():
            raise NotImplementedError(
                "a ShardedEmbeddingBagCollection exchanges data between ranks, which no exported, "
                "traced, fx or ONNX graph can hold: load its checkpoint into a plain collection"
            )

    @never_compiled
    def _exchanged(self, arguments: Given, skipped: Tensor | None) -> Tensor:
        def split_batch() -> tuple[list[Bags], Tensor | None]:
            given = in_order(self.feature_names, arguments)
            try:
                flat = self._flat(given, skipped)
                with torch.no_grad():
                    return self._split(lookups_of(flat, self._features())), flat.weights
            except FAULTS as error:
                self._blame(error, given)
                raise

        output: Tensor = self._run(split_batch)
        return output

    def _run(self, split_batch: SplitBatch, apart: bool = False) -> Any:
        """With `apart`, the features may differ in their bags, and each gets a tensor."""
        exchange = self._exchange.in_this_process()

        def checked_batch() -> tuple[Features, Tensor | None]:
            exchange.require_place_of(self._exchange)
            self._check_not_averaged()
            if torch.is_grad_enabled():
                _sources.watch_earlier_optimizers(self._shards)
            return split_batch()

        dtype = self.output_dtype or promoted([shard._output_dtype for shard in self._shards])
        step = Step(exchange, self._shards, self.features, dtype, apart)
        output = step.run(checked_batch)
        return step.blocks(output) if apart else output

    @property
    def _shards(self) -> list[TableShard]:
        return list(self.tables)  # type: ignore[arg-type]

    def _limit_of(self, module: Member) -> int:
        return NO_LIMIT if keys_of(module) else module.num_embeddings

    def _build(
        self,
        tables: list[BagTable],
        seed: int,
        id_seeds: list[int],
        init: Callable[[int, Tensor], object] | None,
    ) -> list[TableShard]:
        shards = []
        for number, (table, placement) in enumerate(zip(tables, self.plan.placements, strict=True)):
            shard = TableShard(table, Layout.of(len(table.weight), placement), self._exchange)
            if keys := keys_of(shard):
                keys.seed = id_seeds[number]
            if table.weight.is_meta:
                shard._draw(seed, functools.partial(init, number) if init else None)
            else:
                shard.weight.detach().copy_(
                    table_of(table).detach()[shard.rows.start : shard.rows.stop]
                )
            seed += shard._seeds_needed()
            _strays.watch(shard)
            _sources.note_source(shard, table.weight)
            shards.append(shard)
        return shards

    def _split(self, lookups: Lookups) -> list[Bags]:
        """Checks a batch, and cuts it into features."""
        # The kernels do the checking, with their usual messages, on tables that take no memory.
        indices, bags, weights, form, features = lookups
        assert bags is not None
        are_raw = [feature.translated for feature in features]
        if any(are_raw):  # any id is valid, and hashing into one row makes it so for the kernels
            settings = [code for is_raw in are_raw for code in hash_settings(int(is_raw), None)]
            lookups = lookups._replace(indices=ops.hash_ids.default(indices, bags, form, settings))
        check_lookups([shard.num_embeddings for shard in self._shards], lookups)

        lengths = bags.diff() if form == Form.OFFSETS else bags
        lengths = lengths.view(len(features), len(lengths) // len(features))
        ends = lengths.sum(dim=1).cumsum(dim=0).tolist()
        return [
            Bags(indices[start:end], own, None if weights is None else weights[start:end])
            for start, end, own in zip([0, *ends], ends, lengths, strict=False)
        ]

    def _check_not_averaged(self) -> None:
        if (wrapper := running_data_parallel()) is not None:
            synced = set(map(id, [*wrapper._module_parameters, *wrapper.modules_buffers]))
            if any(id(shard.weight) in synced for shard in self._shards):
                raise RuntimeError(
                    "DistributedDataParallel has overwritten the shards with rank 0's: "
                    "wrap the model with bagjit.distributed.data_parallel instead"
                )


known_forwards.add(ShardedEmbeddingBagCollection.forward)


def data_parallel(model: nn.Module, **options: Any) -> DistributedDataParallel:
    """DistributedDataParallel(model, **options), for all of the model but its sharded tables.

    Args:
        model: Its collections are sharded already.
        **options: Those of DistributedDataParallel.
    """
    modules = model.named_modules(remove_duplicate=False)
    shards = {name: module for name, module in modules if isinstance(module, TableShard)}
    _sources.require_untied(model, shards)
    own = [f"{name}.{part}" for name in shards for part in ("weight", "layout")]
    ignored = [*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *own]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
    wrapper = DistributedDataParallel(model, **options)
    exchange = Exchange(wrapper.process_group)
    with exchange.together():
        for name, shard in shards.items():
            if shard.weight.requires_grad and shard._exchange.size < exchange.size:
                raise ValueError(
                    f"{name} is sharded over {shard._exchange.size} of the {exchange.size} ranks, "
                    "so its copies would train apart: shard it over the same group, "
                    "after init_process_group, or freeze it"
                )
    return wrapper


def _check_plan(plan: Plan, collection: EmbeddingBagCollection, world_size: int) -> None:
    if plan.world_size != world_size:
        raise ValueError(f"the plan is for {plan.world_size} ranks, and the group has {world_size}")
    if plan.shapes != (shapes := _planner.shapes_of(collection)):
        raise ValueError(f"the plan is for tables of shapes {plan.shapes}, not {shapes}")
    for number, (table, at) in enumerate(zip(collection.tables, plan.placements, strict=True)):
        if at.sharding == "replicated" and getattr(table, "max_norm", None) is not None:
            raise ValueError(f"table {number} has a max_norm, which would make its replicas differ")
        if keys_of(table) and (at.sharding == "replicated" or len(at.ranks) > 1):
            raise ValueError(f"table {number} is keyed by raw ids, so it must be whole on one rank")


def _check_agreement(plan: Plan, collection: EmbeddingBagCollection, exchange: Exchange) -> None:
    names = (
        "mode",
        "padding_idx",
        "max_norm",
        "norm_type",
        "format",
        "scale",
        "output_dtype",
        "id_map",
    )
    settings = [
        (t.weight.dtype, t.weight.requires_grad, *(getattr(t, name, None) for name in names))
        for t in _planner.tables_of(collection)
    ]
    shared = plan.shapes, plan.placements, settings, collection.features, collection.output_dtype
    if rank := exchange.first_to_differ(repr(shared)):
        raise ValueError(f"ranks 0 and {rank} have different collections or plans")
