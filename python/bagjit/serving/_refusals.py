"""The modules that a model file cannot stand for."""

import torch
from torch.nn import Module

from bagjit import _torchrec
from bagjit.nn import EmbeddingBagCollection
from bagjit.nn._members import MEMBERS
from bagjit.nn._plain import has_call_hooks, has_own_forward
from bagjit.serving._limited import LimitedModel

_WEIGHS = "gives the lookups weights of its own, which no model file holds"
_REMAPS = "turns ids into rows by a map of its own, which no model file holds"
_HOLDS = "holds a table in a form that bagjit cannot save"
# By the start of the full name of a class, or of one of its bases. None needs to be imported.
_FOREIGN = {
    "torchrec.modules.feature_processor": _WEIGHS,
    "torchrec.modules.fp_embedding_modules.": _WEIGHS,
    "torchrec.modules.mc_": _REMAPS,
    "torchrec.modules.hash_mc_": _REMAPS,
    "torchrec.modules.itep_": _REMAPS,
    "torchrec.modules.embedding_modules.": _HOLDS,  # the interfaces, as of fused and quantized ones
    "torchrec.modules.object_pool.": _HOLDS,
    "torchrec.distributed.": _HOLDS,
    "fbgemm_gpu.split_table_batched_embeddings_ops": _HOLDS,
    "fbgemm_gpu.batched_unary_embeddings_ops.": _HOLDS,
    "fbgemm_gpu.tbe.": _HOLDS,
    "torch.ao.nn.quantized.modules.embedding_ops.": _HOLDS,
}
_LOOKUPS_IN_GRAPHS = "embedding", "bagjit.pool", "pool_or_record"


def require_servable(module: Module, path: str) -> None:
    if (reason := _reason_to_refuse(module)) is not None:
        advice = f": to save the rest of the model, give leave_out=[{path!r}]" if path else ""
        raise ValueError(f"{path or 'the model'} ({type(module).__name__}) {reason}{advice}")


def _reason_to_refuse(module: Module) -> str | None:
    is_torchrec = _torchrec.class_of(module) is not None
    if not (is_torchrec or isinstance(module, (*MEMBERS, EmbeddingBagCollection))):
        return _reason_for_foreign(module)
    if _torchrec.has_own_forward(module) if is_torchrec else has_own_forward(module):
        return "has its own forward, which no server would run"
    if has_call_hooks(module):
        return "has hooks, which no server would run, and which may change its lookups"
    return None


def _reason_for_foreign(module: Module) -> str | None:
    if isinstance(module, LimitedModel):
        return "was loaded with a memory_limit, so its rows are in its file and not in tensors"
    names = [f"{cls.__module__}.{cls.__name__}" for cls in type(module).__mro__]
    for start, reason in _FOREIGN.items():
        if any(name.startswith(start) for name in names):
            return reason
    if any(name.endswith(("Embedding", "EmbeddingBag")) for name in names):
        weight = dict(module.named_buffers(recurse=False)).get("weight")
        if weight is not None or any(own.ndim == 2 for own in module.parameters(recurse=False)):
            return _HOLDS
    if isinstance(graph := getattr(module, "graph", None), torch.fx.Graph):
        called = [str(node.target) for node in graph.nodes if node.op == "call_function"]
        if any(lookup in name for name in called for lookup in _LOOKUPS_IN_GRAPHS):
            return "is a captured graph, whose tables are no longer modules"
    return None
