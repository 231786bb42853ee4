"""What a collection reads from each kind of table. csrc/eager/members.cpp reads the same."""

from typing import Any

import torch
from torch import Tensor

from bagjit._ids._maps import keys_of
from bagjit._operations._lookups import NO_PADDING, SUM, TRANSLATED, Feature, read_padding
from bagjit._pytorch._arguments import padding_of, pooling_of
from bagjit._pytorch._packed_rows import table_of
from bagjit.nn import _drop_in
from bagjit.nn._dynamic import DynamicTable
from bagjit.nn._plain import is_plain_class
from bagjit.nn._quantized import QuantizedEmbedding, QuantizedEmbeddingBag, QuantizedTable

_KINDS: dict[type, int] = {
    torch.nn.EmbeddingBag: 1,
    _drop_in.EmbeddingBag: 1,
    torch.nn.Embedding: 2,
    _drop_in.Embedding: 2,
    QuantizedEmbeddingBag: 3,
    QuantizedEmbedding: 4,
}
_READ = (
    *torch.nn.EmbeddingBag.__constants__,
    *("weight", "row_map", "layout", "format", "output_dtype"),
)
MEMBERS = tuple(_KINDS)
_UNPOOLED = torch.nn.Embedding, QuantizedEmbedding


def kind_of(cls: Any) -> int:
    """0 unless C++ can tell all that such a module does from its `__dict__`."""
    if not is_plain_class(cls) or issubclass(cls, DynamicTable):
        return 0
    if cls in _KINDS:
        return _KINDS[cls]
    known = torch.nn.Module.__getattr__, QuantizedTable.__getattr__
    if cls.__getattr__ not in known or any(hasattr(cls, name) for name in _READ):
        return 0
    return next((kind for base, kind in _KINDS.items() if issubclass(cls, base)), 0)


def feature_of(position: int, module: Any) -> Feature:
    padding: int | None = module.padding_idx
    if keys_of(module):
        padding = TRANSLATED
    elif padding is None:
        padding = NO_PADDING
    elif padding < 0:
        padding = padding_of(padding, rows_of(module))
    if has_bags(module):
        return Feature(position, pooling_of(module.mode), padding, module.embedding_dim)
    padding = padding if padding == TRANSLATED else read_padding(padding)
    return Feature(position, SUM, padding, module.embedding_dim)


def has_bags(module: Any) -> bool:
    return not isinstance(module, _UNPOOLED)


def takes_last_offset(module: Any) -> bool:
    return getattr(module, "include_last_offset", False)


def is_sparse(module: Any) -> bool:
    return not isinstance(module, QuantizedTable) and module.sparse


def scales_by_frequency(module: Any) -> bool:
    return not isinstance(module, QuantizedTable) and module.scale_grad_by_freq


def dtype_of(module: Any, table: Tensor) -> torch.dtype:
    return module.output_dtype if isinstance(module, QuantizedTable) else table.dtype


def rows_of(module: Any) -> int:
    row_map = getattr(module, "row_map", None)
    rows: int = (table_of(module) if row_map is None else row_map).shape[0]
    return rows
