"""From any layout of a call to the one signature that a `LimitedModel` is opened for."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from bagjit._plan import SUM
from bagjit.nn._by_feature import by_feature
from bagjit.nn._layouts import bags_of, flattened
from bagjit.serving._loaded import FeatureInfo


class Input(NamedTuple):
    """The arrays of all the features, or of one."""

    indices: Tensor
    offsets: Tensor | None = None
    lengths: Tensor | None = None
    weights: Tensor | None = None
    choices: Tensor | None = None


class Request(NamedTuple):
    inputs: tuple[Input, ...]
    samples: int
    shapes: dict[int, torch.Size]  # of the sequences' indices, by their features' positions


class Interface(NamedTuple):
    features: list[FeatureInfo]
    last_offsets: list[bool]
    pools: bool  # whether any feature does in the file
    weights_dtype: torch.dtype | None

    def request(self, *given: Any) -> Request:
        """Takes indices, offsets, lengths, sample weights and `shared`."""
        count = len(self.features)
        pooled = [f for f, each in enumerate(self.features) if not each.sequence]
        if len(pooled) == count:
            flat, samples = self._joined(pooled, *given)
            return Request((flat,), samples, {})

        apart = by_feature([each.name for each in self.features], *given)
        shared = apart.shared
        shapes = {f: apart.indices[f].shape for f in range(count) if f not in pooled}
        if shared is not None and any(
            shared[f] is not None and shared[f] is not False for f in shapes
        ):
            raise ValueError("shared: must not name a sequence, which gives each lookup once")
        inputs = {f: Input(integers(apart.indices[f]).reshape(-1)) for f in shapes}
        samples = 0
        if pooled:
            own = (None if each is None else [each[f] for f in pooled] for each in apart)
            flat, samples = self._joined(pooled, *own)
            inputs |= zip(pooled, self._split(pooled, flat), strict=True)
        return Request(tuple(inputs[f] for f in range(count)), samples, shapes)

    def _joined(
        self, chosen: list[int], indices: Any, offsets: Any, lengths: Any, weights: Any, shared: Any
    ) -> tuple[Input, int]:
        """These features in the flat layout, and their count of samples."""
        weighted = [self.features[f].weighted for f in chosen]
        if isinstance(weights, list | tuple) and len(weights) == len(weighted):
            weights = [own if reads else None for own, reads in zip(weights, weighted, strict=True)]
        if isinstance(indices, list | tuple):
            indices = [integers(own) for own in indices]
        last_offsets = [self.last_offsets[f] for f in chosen]
        (indices, offsets, lengths, weights), choices = flattened(
            indices, offsets, lengths, weights, [SUM] * len(chosen), last_offsets, shared
        )
        bags = integers(bags_of(indices, offsets, lengths, len(chosen)))
        samples = (len(bags) - (offsets is not None)) // len(chosen)
        if choices is not None:
            samples, choices = choices.shape[1], integers(choices).reshape(-1)
        flat = Input(integers(indices), *((None, bags) if offsets is None else (bags, None)))
        if not self.pools:
            _require_single(flat, weights, choices)
            return Input(flat.indices), samples
        if self.weights_dtype is None:
            weights = None
        elif weights is None:
            weights = torch.ones(len(indices), dtype=self.weights_dtype, device="cpu")
        else:
            weights = floats_as(self.weights_dtype, weights, "per_sample_weights")
        return flat._replace(weights=weights, choices=choices), samples

    def _split(self, chosen: list[int], flat: Input) -> list[Input]:
        if not self.pools:
            return [Input(own) for own in flat.indices.view(len(chosen), -1)]
        apart = by_feature([self.features[f].name for f in chosen], *flat[:4], None)
        assert apart.lengths is not None
        return [
            Input(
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
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise RuntimeError(f"indices and bags must be integers, not {tensor.dtype}")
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


def _require_single(flat: Input, weights: Tensor | None, choices: Tensor | None) -> None:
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
