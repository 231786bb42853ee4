"""Modules. Those that share a name with PyTorch's subclass it, and keep its `state_dict`."""

from bagjit.nn._collection import EmbeddingBagCollection
from bagjit.nn._drop_in import Embedding, EmbeddingBag, LayerNorm, RMSNorm
from bagjit.nn._input_block import InputBlock
from bagjit.nn._quantized import QuantizedEmbeddingBag

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "InputBlock",
    "LayerNorm",
    "QuantizedEmbeddingBag",
    "RMSNorm",
]
