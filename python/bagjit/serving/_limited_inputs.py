"""From any layout of a call to the one signature that a `LimitedModel` is opened for."""

from typing import NamedTuple

import torch
from torch import Tensor

from bagjit._plan import SUM
from bagjit._pytorch._arguments import require_integers
from bagjit.nn._by_feature import by_feature
from bagjit.nn._layouts import Flat, Given, bags_of, flattened
from bagjit.nn._names import in_order
from bagjit.serving._loaded import FeatureInfo


class Request(NamedTuple):
    inputs: tuple[Flat, ...]  # one for all the features, or one for each
    samples: int
    shapes: dict[int, torch.Size]  # of the sequences' indices, by their features' positions


class Interface(NamedTuple):
    features: tuple[FeatureInfo, ...]
    last_offsets: list[bool]
    pools: bool  # whether any feature does in the file
    weights_dtype: torch.dtype | None

    def request(self, given: Given) -> Request:
        names, count = [each.name for each in self.features], len(self.features)
        given = in_order(names, given)
        pooled = [f for f, each in enumerate(self.features) if not each.sequence]
        if len(pooled) == count:
            flat, samples = self._joined(pooled, given)
            return Request((flat,), samples, {})

        apart = by_feature(names, given)
        shared = apart.shared
        shapes = {f: apart.indices[f].shape for f in range(count) if f not in pooled}
        if shared is not None and any(
            shared[f] is not None and shared[f] is not False for f in shapes
        ):
            raise ValueError("shared: must not name a sequence, which gives each lookup once")
        inputs = {f: Flat(integers(apart.indices[f]).reshape(-1)) for f in shapes}
        samples = 0
        if pooled:
            flat, samples = self._joined(pooled, apart.of(pooled))
            inputs |= zip(pooled, self._split(pooled, flat), strict=True)
        return Request(tuple(inputs[f] for f in range(count)), samples, shapes)

    def _joined(self, chosen: list[int], given: Given) -> tuple[Flat, int]:
        """These features in the flat layout, and their count of samples."""
        indices, offsets, lengths, weights, shared = given
        weighted = [self.features[f].weighted for f in chosen]
        if isinstance(weights, list | tuple) and len(weights) == len(weighted):
            weights = [own if reads else None for own, reads in zip(weights, weighted, strict=True)]
        if isinstance(indices, list | tuple):
            indices = [integers(own) for own in indices]
        last_offsets = [self.last_offsets[f] for f in chosen]
        flat = flattened(
            (indices, offsets, lengths, weights, shared), [SUM] * len(chosen), last_offsets
        )
        indices, offsets, _, weights, choices = flat
        bags = integers(bags_of(flat, len(chosen)))
        samples = (len(bags) - (offsets is not None)) // len(chosen)
        if choices is not None:
            samples, choices = choices.shape[1], integers(choices).reshape(-1)
        flat = Flat(integers(indices), *((None, bags) if offsets is None else (bags, None)))
        if not self.pools:
            _require_single(flat, weights, choices)
            return Flat(flat.indices), samples
        if self.weights_dtype is None:
            weights = None
        elif weights is None:
            weights = torch.ones(len(indices), dtype=self.weights_dtype, device="cpu")
        else:
            weights = floats_as(self.weights_dtype, weights, "per_sample_weights")
        return flat._replace(weights=weights, choices=choices), samples

    def _split(self, chosen: list[int], flat: Flat) -> list[Flat]:
        if not self.pools:
            return [Flat(own) for own in flat.indices.view(len(chosen), -1)]
        apart = by_feature([self.features[f].name for f in chosen], (*flat[:4], None))
        assert apart.lengths is not None
        return [
            Flat(
                apart.indices[i],
                None,
                apart.lengths[i],
                apart.weights[i] if apart.weights and self.features[f].weighted else None,
                None if flat.choices is None else flat.choices.view(len(chosen), -1)[i],
            )
            for i, f in enumerate(chosen)
        ]


def integers(tensor: object) -> Tensor:
    """As int64."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"indices and bags must be tensors, not {type(tensor).__name__}")
    require_integers(tensor)
    return tensor.long()


def floats_as(dtype: torch.dtype, tensor: Tensor, name: str) -> Tensor:
    """With the same values."""
    if tensor.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(f"{name} requires a gradient: a model with a memory_limit gives none")
    if not tensor.is_floating_point() or torch.promote_types(tensor.dtype, dtype) != dtype:
        raise TypeError(
            f"{name} is {tensor.dtype}: under a memory_limit it must be {dtype} or narrower, so "
            "load the model with a wider output_dtype"
        )
    return tensor.to(dtype)


def _require_single(flat: Flat, weights: Tensor | None, choices: Tensor | None) -> None:
    count = len(flat.indices)
    if flat.offsets is not None:
        are_single = flat.offsets.equal(torch.arange(count + 1, device="cpu"))
    else:
        are_single = flat.lengths is not None and flat.lengths.equal(torch.ones_like(flat.indices))
    if not are_single or weights is not None or choices is not None:
        raise ValueError(
            "no feature of the model pools, so under a memory_limit each sample must have one "
            "index of its own, and no weight"
        )
