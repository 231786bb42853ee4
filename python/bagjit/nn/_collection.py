"""Many tables in one call."""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bagjit import functional
from bagjit._arguments import check_sample_weights, padding_of, pooling_of
from bagjit._forward import check_lookups, pool, renorm
from bagjit._handback import can_run, features_apart
from bagjit._lookups import (
    NO_PADDING,
    SUM,
    UNPACKED,
    Feature,
    Form,
    Lookups,
    codes_of,
    features_of,
)
from bagjit.nn._plain import are_plain, known_forwards
from bagjit.nn._quantized import FORMATS, QuantizedEmbeddingBag


class EmbeddingBagCollection(torch.nn.Module):
    """Pools several features in one call, and puts their outputs side by side.

    `tables` are EmbeddingBags, ours or PyTorch's, or QuantizedEmbeddingBags, each with its own
    width, type, mode and padding. `features` gives each feature's position in `tables`, so features
    can share a table; the default is one feature for each. The output's type defaults to the one
    that the tables' types promote to. A table that has a hook or its own `forward` is called, and
    the features are then pooled one at a time.
    """

    def __init__(
        self,
        tables: Iterable[torch.nn.EmbeddingBag | QuantizedEmbeddingBag],
        features: Iterable[int] | None = None,
        *,
        output_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.tables = torch.nn.ModuleList(tables)
        self.features = tuple(range(len(self.tables)) if features is None else features)
        self.output_dtype = output_dtype
        for position, table in enumerate(self.tables):
            if not isinstance(table, torch.nn.EmbeddingBag | QuantizedEmbeddingBag):
                raise TypeError(
                    f"tables[{position}] is a {type(table).__name__}: "
                    "must be an EmbeddingBag or a QuantizedEmbeddingBag"
                )
            if getattr(table, "scale_grad_by_freq", False):
                raise ValueError(f"tables[{position}]: a collection has no scale_grad_by_freq")
        if not self.features:
            raise ValueError("features is empty: a collection needs one or more")
        for position, index in enumerate(self.features):
            if not 0 <= index < len(self.tables):
                raise ValueError(
                    f"features[{position}] = {index}: must be in [0, {len(self.tables)}), "
                    "the positions of the tables"
                )

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        *,
        lengths: Tensor | None = None,
    ) -> Tensor:
        """Takes TorchRec's layout and returns [B, the sum of the features' widths].

        `indices` holds F * B bags, feature after feature, divided by F * B + 1 `offsets` or by
        F * B `lengths`. Sample weights apply to the features whose mode is "sum".
        """
        modules: list[Any] = list(self.tables)
        if not _can_pool(modules):
            return self._one_by_one(indices, offsets, lengths, per_sample_weights)
        tables = [module.weight for module in modules]
        if not can_run(indices, offsets, lengths, per_sample_weights, *tables):
            return self._one_by_one(indices, offsets, lengths, per_sample_weights)
        lookups = self._lookups(indices, offsets, lengths, per_sample_weights)
        dtype = self.output_dtype or _promoted(list(map(_dtype_of, modules, tables)))
        return _pool(modules, tables, lookups, dtype)

    def extra_repr(self) -> str:
        return f"features={self.features}"

    def __prepare_scriptable__(self) -> NoReturn:
        raise NotImplementedError(
            f"torch.jit.script cannot compile the {type(self).__name__}, whose forward is Python "
            "that TorchScript lacks: use torch.export or torch.jit.trace"
        )

    def _features(self) -> tuple[Feature, ...]:
        modules: list[Any] = list(self.tables)
        of_table = [
            Feature(position, pooling_of(module.mode), _padding_of(module), module.embedding_dim)
            for position, module in enumerate(modules)
        ]
        return tuple(of_table[position] for position in self.features)

    def _lookups(
        self,
        indices: Tensor,
        offsets: Tensor | None,
        lengths: Tensor | None,
        weights: Tensor | None,
    ) -> Lookups:
        return _lookups_of(indices, offsets, lengths, weights, self._features())

    def _one_by_one(
        self,
        indices: Tensor,
        offsets: Tensor | None,
        lengths: Tensor | None,
        weights: Tensor | None,
    ) -> Tensor:
        """Calls each table that has more to run than its sums, or all if the kernels cannot run."""
        modules: list[Any] = list(self.tables)
        on_kernels = can_run(indices, offsets, lengths, weights)
        features = self._features()
        # A table's own forward may take indices beyond its rows, and hash them.
        rows = [_rows_of(module) if are_plain([module]) else None for module in modules]
        calls = _split(indices, offsets, lengths, weights, codes_of(features), rows)
        dtype = self.output_dtype or _promoted([_dtype_of(m, m.weight) for m in modules])
        outputs = []
        for position, feature in enumerate(features):
            module, call = modules[feature.table], calls[position]
            own_weights = call[2] if weights is not None and feature.pooling == SUM else None
            if on_kernels and _can_pool([module]) and can_run(table := module.weight):
                own = call[0], call[1], own_weights, Form.OFFSETS, (feature._replace(table=0),)
                outputs.append(_pool([module], [table], Lookups(*own), dtype))
                continue
            arguments = [call[0], call[1] if module.include_last_offset else call[1][:-1]]
            if own_weights is not None:
                arguments.append(_sample_weights_for(module.weight, own_weights))
            with _OurFunction() if on_kernels or torch.jit.is_tracing() else nullcontext():
                outputs.append(module(*arguments))
        output = torch.cat(outputs, dim=1)
        return output.to(self.output_dtype or _promoted([output.dtype, dtype]))


known_forwards.add(EmbeddingBagCollection.forward)


class _OurFunction(TorchFunctionMode):
    """Runs PyTorch's tables as ours, so that a hook or a tracer changes no sum and no step."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.nn.functional.embedding_bag:
            func = functional.embedding_bag
        return func(*args, **(kwargs or {}))


def _pool(modules: list[Any], tables: list[Tensor], lookups: Lookups, dtype: torch.dtype) -> Tensor:
    quantized = [isinstance(module, QuantizedEmbeddingBag) for module in modules]
    sparse = [not q and module.sparse for module, q in zip(modules, quantized, strict=True)]
    capped = [not q and m.max_norm is not None for m, q in zip(modules, quantized, strict=True)]
    if any(capped):
        check_lookups([_rows_of(module) for module in modules], lookups)
        for indices, offsets, _, form, (feature,) in features_apart(lookups):
            if capped[feature.table]:
                module, table = modules[feature.table], tables[feature.table]
                renorm(table, indices, offsets, form, module.max_norm, module.norm_type)

    packing: list[int] = []
    row_maps: list[Tensor | None] = []
    if any(quantized):
        for module, is_quantized in zip(modules, quantized, strict=True):
            packing += [FORMATS[module.format] if is_quantized else UNPACKED, module.embedding_dim]
            row_maps.append(module.row_map if is_quantized else None)
    return pool(tables, lookups, dtype, sparse=sparse, packing=packing, row_maps=row_maps)[0]


def _can_pool(modules: list[Any]) -> bool:
    return are_plain(modules) and not any(map(_scales_by_frequency, modules))


def _scales_by_frequency(module: Any) -> bool:
    """It was set after the collection was built. The counts are then each feature's own."""
    return not isinstance(module, QuantizedEmbeddingBag) and module.scale_grad_by_freq


def _dtype_of(module: Any, table: Tensor) -> torch.dtype:
    return module.output_dtype if isinstance(module, QuantizedEmbeddingBag) else table.dtype


def _rows_of(module: Any) -> int:
    row_map = getattr(module, "row_map", None)
    rows: int = (module.weight if row_map is None else row_map).shape[0]
    return rows


def _padding_of(module: Any) -> int:
    padding_idx: int | None = module.padding_idx
    if padding_idx is None:
        return NO_PADDING
    return padding_idx if padding_idx >= 0 else padding_of(padding_idx, _rows_of(module))


def _lookups_of(
    indices: Tensor,
    offsets: Tensor | None,
    lengths: Tensor | None,
    weights: Tensor | None,
    features: tuple[Feature, ...],
) -> Lookups:
    bags = lengths if offsets is None else offsets
    if bags is None or (offsets is not None and lengths is not None):
        raise ValueError("give either offsets or lengths")
    name, extra = ("lengths", 0) if offsets is None else ("offsets", 1)
    if indices.ndim != 1 or bags.ndim != 1:
        raise ValueError(f"indices and {name} must have 1 dimension each")
    count = bags.shape[0]
    if count < extra or (count - extra) % len(features) != 0:
        raise ValueError(
            f"{name} has {count} elements: must have {len(features)} * B + {extra} "
            f"for {len(features)} features of B bags"
        )
    if weights is not None:
        poolings = [feature.pooling for feature in features]
        check_sample_weights(weights, indices, SUM if SUM in poolings else poolings[0])
    form = Form.LENGTHS if offsets is None else Form.OFFSETS
    return Lookups(indices, bags, weights, form, features)


# Each of the rest is one node of an fx graph, so that its branches see each call's arguments.


@torch.fx.wrap
def _split(
    indices: Tensor,
    offsets: Tensor | None,
    lengths: Tensor | None,
    weights: Tensor | None,
    codes: Sequence[int],
    rows: Sequence[int | None],
) -> list[Any]:
    """Each feature's indices, B + 1 offsets and sample weights. `rows` bounds the indices."""
    lookups = _lookups_of(indices, offsets, lengths, weights, features_of(codes))
    if not can_run(*lookups[:3]):
        return features_apart(lookups)
    # Slices would hide bad offsets, and an early table's `max_norm` would act before a late error.
    check_lookups([1] * len(rows), lookups._replace(indices=torch.zeros_like(indices)))
    apart = features_apart(lookups)
    for own in apart:
        (feature,) = own.features
        if (count := rows[feature.table]) is not None:
            check_lookups([count], own._replace(features=(feature._replace(table=0),)))
    return apart


@torch.fx.wrap
def _sample_weights_for(table: Tensor, weights: Tensor | None) -> Tensor | None:
    """PyTorch's operators take the table's type only."""
    if weights is None or not table.is_floating_point() or can_run(table, weights):
        return weights
    return weights.to(table.dtype)


@torch.fx.wrap
def _promoted(dtypes: Sequence[torch.dtype]) -> torch.dtype:
    return functools.reduce(torch.promote_types, dtypes)
