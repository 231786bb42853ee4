"""TorchRec's collections on bagjit. This file does not import TorchRec; those beside it may.

TorchRec finds its quantizers and sharders by a module's exact class, so a converted collection
keeps its class and gets a `forward` of its own.
"""

import copy
import sys
from typing import Any

from torch.nn import Module, Parameter

from bagjit._torchrec._pages import prefer_huge_pages


def class_of(module: Module) -> Any:
    """The TorchRec collection that `module` is an instance of, or None."""
    # No model can hold one before TorchRec is loaded.
    if (loaded := sys.modules.get("torchrec.modules.embedding_modules")) is None:
        return None
    classes = loaded.EmbeddingBagCollection, loaded.EmbeddingCollection
    return next((cls for cls in classes if isinstance(module, cls)), None)


def is_converted(module: Module) -> bool:
    if "forward" not in vars(module) or class_of(module) is None:
        return False
    from bagjit._torchrec._forward import Forward

    return isinstance(getattr(module.forward, "__self__", None), Forward)


def is_sharded(module: Module) -> bool:
    return is_converted(module) and vars(module)["forward"].__self__.sharded is not None


def has_own_forward(module: Module) -> bool:
    replaced = "forward" in vars(module) and not is_converted(module)
    return replaced or type(module).forward is not class_of(module).forward


def tables_of(module: Any) -> Any:
    """The ModuleDict."""
    return module.embedding_bags if pools(module) else module.embeddings


def configs_of(module: Any) -> Any:
    return module.embedding_bag_configs() if pools(module) else module.embedding_configs()


def pools(module: Module) -> bool:
    return bool(class_of(module).__name__ == "EmbeddingBagCollection")


def convert(module: Module, sharded: Module | None = None) -> None:
    """`sharded` is the collection that the module's tables are the shards of."""
    # A copy has the same tables. A reference to `module` itself would make a cycle, and keep the
    # tables in memory until the garbage collector's next full pass.
    plain = copy.copy(module)
    vars(plain).pop("forward", None)
    module.forward = forward_v1(plain, sharded).forward
    for weight in module.parameters():
        if type(weight) is Parameter and weight.is_cpu:
            prefer_huge_pages(weight)


def revert(module: Module) -> None:
    del module.forward


def forward_v1(plain: Module, sharded: Module | None) -> Any:
    """Pickles name this function, so it must keep its name, place and arguments."""
    if sharded is None:
        from bagjit._torchrec._forward import PooledForward, SequenceForward

        return (PooledForward if pools(plain) else SequenceForward)(plain)
    from bagjit._torchrec._sharded import ShardedPooledForward, ShardedSequenceForward

    return (ShardedPooledForward if pools(plain) else ShardedSequenceForward)(plain, sharded)
