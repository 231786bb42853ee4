"""Tables beyond one machine, on torch.distributed."""

from bagjit import _public
from bagjit.distributed._checkpoint import load, save
from bagjit.distributed._collection import ShardedEmbeddingBagCollection, data_parallel
from bagjit.distributed._plan import Placement, Plan
from bagjit.distributed._planner import plan
from bagjit.distributed._shard import shard

__all__ = [
    "Placement",
    "Plan",
    "ShardedEmbeddingBagCollection",
    "data_parallel",
    "load",
    "plan",
    "save",
    "shard",
]
_public.publish(__name__)
