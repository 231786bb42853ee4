"""The `dot` method of each kind of table."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from bagjit import functional
from bagjit._ids._gradients import saving_rows
from bagjit._ids._maps import IdMap, keys_of
from bagjit._ids._translate import require_eager_or_compiled, translated
from bagjit._operations._dot import dot, over_queries
from bagjit._plan import SUM, Feature, Lookups, Scored
from bagjit._pytorch._arguments import require_tensor
from bagjit._pytorch._handback import can_run
from bagjit._pytorch._packed_rows import table_of
from bagjit._pytorch._torch_private import never_compiled
from bagjit.nn._plain import has_weight_hooks

if TYPE_CHECKING:
    from bagjit.nn._dynamic import DynamicTable
    from bagjit.nn._quantized import QuantizedTable


def dot_of_plain(
    table: torch.nn.Embedding | torch.nn.EmbeddingBag,
    input: Tensor | None,
    query: Tensor,
    offsets: Tensor | None,
) -> Tensor:
    _require_current_weight(table)
    return functional.embedding_dot(
        input,
        table.weight,
        query,
        offsets,
        include_last_offset=getattr(table, "include_last_offset", False),
        padding_idx=table.padding_idx,
        max_norm=table.max_norm,
        norm_type=table.norm_type,
        scale_grad_by_freq=table.scale_grad_by_freq,
        sparse=table.sparse,
    )


def dot_of_dynamic(
    table: "DynamicTable", input: Tensor | None, query: Tensor, offsets: Tensor | None
) -> Tensor:
    _require_current_weight(table)
    require_eager_or_compiled(query)
    keys, settings = table.id_map, vars(table)
    feature = Feature(
        0, SUM, gradient=bool(table.sparse), by_freq=bool(table.scale_grad_by_freq), translated=True
    )

    def score(ids: Tensor | None, bags: Tensor | None, form: int, queries: Tensor) -> Tensor:
        weight = table_of(table)
        if ids is None:
            trains = torch.is_grad_enabled() and weight.requires_grad
            if not (isinstance(keys, IdMap) and trains):
                return functional.embedding_dot(
                    None,
                    _rows_in_use(weight, keys),
                    queries,
                    max_norm=settings["max_norm"],
                    norm_type=settings["norm_type"],
                    scale_grad_by_freq=table.scale_grad_by_freq,
                    sparse=table.sparse,
                )
            ids = _ids_of(keys).expand(queries.shape[0], -1)  # the map must know of each gradient
        _require_plain(weight, queries)
        rows, bags, *_ = translated(
            [table], [keys.capacity], Lookups(ids, bags, None, form, (feature,))
        )
        scored = Scored(rows, bags, form, feature)
        if isinstance(keys, IdMap) and torch.is_grad_enabled():
            return saving_rows(rows, queries, dot, [weight], scored, queries)
        return dot([weight], scored, queries)

    last = settings.get("include_last_offset", False)
    return over_queries(score, table.embedding_dim, input, query, offsets, last)


def dot_of_quantized(
    table: "QuantizedTable", input: Tensor | None, query: Tensor, offsets: Tensor | None
) -> Tensor:
    keys, tables = keys_of(table), [table_of(table)]
    feature = table._packed(Feature(0, SUM, translated=keys is not None), tables)

    def score(indices: Tensor | None, bags: Tensor | None, form: int, queries: Tensor) -> Tensor:
        _require_plain(indices, bags, queries, tables[0])
        if indices is None:
            tables[0] = _rows_in_use(tables[0], keys)
        elif keys:
            call = Lookups(indices, bags, None, form, (feature,))
            indices, bags, *_ = translated([table], [table.num_embeddings], call)
        return dot(tables, Scored(indices, bags, form, feature), queries)

    require_tensor("query", query)
    _require_plain(query)
    return over_queries(score, feature.width, input, query, offsets, table.include_last_offset)


def _rows_in_use(weight: Tensor, keys: object) -> Tensor:
    return weight[: _ids_of(keys).shape[0]] if isinstance(keys, IdMap) else weight


@never_compiled
def _ids_of(keys: IdMap) -> Tensor:
    return keys.ids()


def _require_plain(*tensors: Tensor | None) -> None:
    if not can_run(*tensors):
        raise NotImplementedError(
            "the dot of a quantized or dynamic table takes plain tensors on the CPU, outside "
            "torch.func, and can be captured only by torch.compile and torch.export"
        )


def _require_current_weight(table: torch.nn.Module) -> None:
    if has_weight_hooks(table):
        raise RuntimeError(
            "a hook computes this table's weight before each call, and dot runs no hooks: use "
            "torch.nn.utils.parametrize, or score the table's output"
        )
