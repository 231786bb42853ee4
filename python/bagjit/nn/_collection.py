"""Many tables in one call."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from bagjit import _handback
from bagjit._arguments import check_sample_weights, pooling_of
from bagjit._forward import pool, renorm
from bagjit._lookups import NO_PADDING, SUM, Feature, Form, Lookups
from bagjit.nn._quantized import FORMATS, QuantizedEmbeddingBag


class EmbeddingBagCollection(torch.nn.Module):
    """Pools several features in one call, and puts their outputs side by side.

    `tables` are EmbeddingBags, ours or PyTorch's, or QuantizedEmbeddingBags, each with its own
    width, type, mode and padding. `features` gives each feature's position in `tables`, so features
    can share a table; the default is one feature for each. The output's type defaults to the one
    that the tables' types promote to.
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
        tables = [module.weight for module in modules]
        lookups = self._lookups(indices, offsets, lengths, per_sample_weights)
        sparse = [getattr(module, "sparse", False) for module in modules]
        quantized = [isinstance(module, QuantizedEmbeddingBag) for module in modules]
        dtype = self.output_dtype or functools.reduce(
            torch.promote_types,
            [
                m.output_dtype if q else m.weight.dtype
                for m, q in zip(modules, quantized, strict=True)
            ],
        )
        can_run = _handback.can_run(*lookups[:3], *tables)
        if any(getattr(module, "max_norm", None) is not None for module in modules):
            self._renorm(lookups, can_run)

        if any(quantized):
            packing = [
                code
                for module, is_quantized in zip(modules, quantized, strict=True)
                for code in (FORMATS[module.format] if is_quantized else -1, module.embedding_dim)
            ]
            row_maps = [getattr(module, "row_map", None) for module in modules]
            return pool(tables, lookups, dtype, sparse=sparse, packing=packing, row_maps=row_maps)[
                0
            ]
        if can_run:
            return pool(tables, lookups, dtype, sparse=sparse)[0]
        return _handback.pool(tables, lookups, sparse).to(dtype)

    def extra_repr(self) -> str:
        return f"features={self.features}"

    def _lookups(
        self,
        indices: Tensor,
        offsets: Tensor | None,
        lengths: Tensor | None,
        weights: Tensor | None,
    ) -> Lookups:
        bags = lengths if offsets is None else offsets
        if bags is None or (offsets is not None and lengths is not None):
            raise ValueError("give either offsets or lengths")
        name, extra = ("lengths", 0) if offsets is None else ("offsets", 1)
        if indices.ndim != 1 or bags.ndim != 1:
            raise ValueError(f"indices and {name} must have 1 dimension each")
        count = bags.shape[0]
        if count < extra or (count - extra) % len(self.features) != 0:
            raise ValueError(
                f"{name} has {count} elements: must have {len(self.features)} * B + {extra} "
                f"for {len(self.features)} features of B bags"
            )

        modules: list[Any] = list(self.tables)
        of_table = [
            Feature(
                position,
                pooling_of(module.mode),
                NO_PADDING if module.padding_idx is None else module.padding_idx,
                module.embedding_dim,
            )
            for position, module in enumerate(modules)
        ]
        features = tuple(of_table[position] for position in self.features)
        if weights is not None:
            poolings = [feature.pooling for feature in features]
            check_sample_weights(weights, indices, SUM if SUM in poolings else poolings[0])
        form = Form.LENGTHS if offsets is None else Form.OFFSETS
        return Lookups(indices, bags, weights, form, features)

    def _renorm(self, lookups: Lookups, can_run: bool) -> None:
        modules: list[Any] = list(self.tables)
        if can_run:
            _check(modules, lookups)
        for indices, offsets, _, form, (feature,) in _handback.features_apart(lookups):
            module = modules[feature.table]
            if getattr(module, "max_norm", None) is None:
                continue
            if can_run:
                renorm(module.weight, indices, offsets, form, module.max_norm, module.norm_type)
            else:
                weight = module.weight.detach()
                torch.embedding_renorm_(weight, indices, module.max_norm, module.norm_type)


def _check(modules: list[Any], lookups: Lookups) -> None:
    """Raises for any feature's bad input, before the first table is renormalized."""
    row_maps = [getattr(module, "row_map", None) for module in modules]
    stand_ins = [
        torch.zeros(1, 1).expand(len(module.weight if row_map is None else row_map), 1)
        for module, row_map in zip(modules, row_maps, strict=True)
    ]
    features = tuple(feature._replace(width=1) for feature in lookups.features)
    with torch.no_grad():
        pool(stand_ins, lookups._replace(features=features), torch.float32)
