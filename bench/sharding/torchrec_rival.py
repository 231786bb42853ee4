"""The same step in TorchRec, with FBGEMM's fused Adagrad."""

from collections.abc import Callable

import dlrm_v2
import torch
import torch.distributed as dist
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingPlan

Outputs = list[torch.Tensor]  # by table
Step = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], Outputs]


def build(cap: int, batch_size: int, start: float, balanced: bool) -> Step:
    """On TorchRec's own plan, made from the bag lengths, or on tables balanced by their lookups."""
    names = [f"t{table}" for table in range(len(dlrm_v2.ROWS))]
    configs = [
        torchrec.EmbeddingBagConfig(
            name=name,
            feature_names=[name],
            num_embeddings=rows,
            embedding_dim=dlrm_v2.WIDTH,
            weight_init_min=start,
            weight_init_max=start,
        )
        for name, rows in zip(names, dlrm_v2.capped_rows(cap), strict=True)
    ]
    tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(torch.optim.Adagrad, tables.parameters(), dict(dlrm_v2.ADAGRAD))
    sharders = [EmbeddingBagCollectionSharder()]
    lengths = dict(zip(names, dlrm_v2.BAG_LENGTHS, strict=True))
    ranks = dist.get_world_size()
    if balanced:
        lookups, placements = [0] * ranks, {}
        for name in sorted(names, key=lengths.get, reverse=True):
            rank = lookups.index(min(lookups))
            lookups[rank] += lengths[name] + 1
            placements[name] = table_wise(rank=rank)
        by_table = construct_module_sharding_plan(
            tables, placements, sharders[0], local_size=ranks, device_type="cpu"
        )
        plan = ShardingPlan({"": by_table})
    else:
        plan = EmbeddingShardingPlanner(
            Topology(world_size=ranks, compute_device="cpu"),
            batch_size=batch_size,
            constraints={
                name: ParameterConstraints(pooling_factors=[lengths[name]]) for name in names
            },
        ).collective_plan(tables, sharders, dist.group.WORLD)
    model = DistributedModelParallel(
        tables, device=torch.device("cpu"), plan=plan, sharders=sharders
    )

    def step(indices: torch.Tensor, lengths: torch.Tensor, grad: torch.Tensor) -> Outputs:
        pooled = model(torchrec.KeyedJaggedTensor.from_lengths_sync(names, indices, lengths)).wait()
        pooled.values().backward(grad)  # the optimizer runs inside
        return [pooled[name] for name in names]

    return step
