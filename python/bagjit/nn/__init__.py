"""Modules. Those that share a name with PyTorch's subclass it, and keep its `state_dict`."""

from bagjit import _public
from bagjit.nn import _names
from bagjit.nn._collection import EmbeddingBagCollection
from bagjit.nn._drop_in import Embedding, EmbeddingBag, LayerNorm, RMSNorm
from bagjit.nn._dynamic import DynamicEmbedding, DynamicEmbeddingBag
from bagjit.nn._input_block import InputBlock
from bagjit.nn._quantized import QuantizedEmbedding, QuantizedEmbeddingBag

__all__ = [
    "DynamicEmbedding",
    "DynamicEmbeddingBag",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "InputBlock",
    "LayerNorm",
    "QuantizedEmbedding",
    "QuantizedEmbeddingBag",
    "RMSNorm",
]
_public.publish(__name__, _names.NamedTables)
