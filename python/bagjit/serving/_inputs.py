"""A call's arrays with an entry for each feature, for a loaded model that treats some apart."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as pytorch

from bagjit._plan import SUM
from bagjit._pytorch._arguments import check_sample_weights
from bagjit.nn._shared import flat_choices


class Inputs(NamedTuple):
    indices: Sequence[Tensor]
    offsets: Sequence[Tensor | None] | None
    lengths: Sequence[Tensor | None] | None
    weights: Sequence[Tensor | None] | None
    shared: Sequence[Tensor | bool | None] | None


def by_feature(
    count: int, indices: Any, offsets: Any, lengths: Any, weights: Any, shared: Any
) -> Inputs:
    """From any layout of a collection of `count` features."""
    if offsets is not None and lengths is not None:
        raise ValueError("give either offsets or lengths")
    if isinstance(indices, list | tuple):
        inputs = Inputs(indices, offsets, lengths, weights, shared)
        for name, arrays in zip(Inputs._fields, inputs, strict=True):
            if arrays is not None and not (
                isinstance(arrays, list | tuple) and len(arrays) == count
            ):
                raise ValueError(f"{name}: must be a list of {count}, with one for each feature")
        return inputs
    if not all(each is None or isinstance(each, Tensor) for each in (offsets, lengths, weights)):
        raise TypeError("offsets, lengths and per_sample_weights: must be tensors, as indices is")
    if weights is not None:
        check_sample_weights(weights, indices, SUM)
    choices = None if shared is None else flat_choices(shared, count).unbind()
    if offsets is None and lengths is None:
        if indices.ndim != 2 or indices.shape[1] != count:
            raise ValueError(
                f"indices has shape {list(indices.shape)}: must be [B, {count}] for {count} "
                "features, or come with offsets or lengths"
            )
        columns = None if weights is None else weights.unbind(1)
        return Inputs(indices.unbind(1), None, None, columns, choices)
    own_lengths = _lengths_by_feature(count, indices, offsets, lengths)
    sizes = own_lengths.sum(1).tolist()
    return Inputs(
        indices[: sum(sizes)].split(sizes),
        None,
        own_lengths.unbind(),
        None if weights is None else weights[: sum(sizes)].split(sizes),
        choices,
    )


def _lengths_by_feature(count: int, indices: Tensor, offsets: Any, lengths: Any) -> Tensor:
    name, bags = ("lengths", lengths) if offsets is None else ("offsets", offsets)
    extra = int(offsets is not None)
    if indices.ndim != 1 or bags.ndim != 1 or len(bags) < extra or (len(bags) - extra) % count:
        raise ValueError(
            f"indices and {name} must have 1 dimension each, and {name} {count} * B + {extra} "
            f"elements for {count} features of B bags"
        )
    if bags.is_floating_point() or bags.dtype == torch.bool:
        raise RuntimeError(f"indices and bags must be integers, not {bags.dtype}")
    own: Tensor = bags.long() if offsets is None else bags.long().diff()
    is_outside = ((own < 0) | (own > len(indices))).any() or own.sum() > len(indices)
    if is_outside or (extra and bags[0] != 0):
        raise RuntimeError(
            f"{name}: the bags must start at 0, never run backwards, and end within the "
            f"{len(indices)} indices"
        )
    return own.view(count, len(own) // count)


def weights_by_position(weights: Tensor, inputs: Inputs, f: int, has_last_offset: bool) -> Tensor:
    """The weight of each of a feature's lookups. The collection refuses bags that are not sound."""
    indices = inputs.indices[f]
    offsets, lengths = (None if each is None else each[f] for each in inputs[1:3])
    if offsets is None and lengths is None:
        length = indices.shape[1] if indices.ndim == 2 else 1
        _require_weights(weights, length)
        return weights[:length].expand(indices.shape)
    if offsets is None:
        assert lengths is not None
        bounds = pytorch.pad(lengths.cumsum(0), (1, 0))
    else:
        bounds = pytorch.pad(offsets.long(), (0, int(not has_last_offset)), value=len(indices))
    if len(bounds) < 2:
        return weights[:1].expand(indices.shape)
    _require_weights(weights, int(bounds.diff().max()))
    places = torch.arange(len(indices), device=indices.device)
    starts = bounds[torch.searchsorted(bounds, places, right=True) - 1]
    # A trace has lost the check above, and fails here instead. Indices after the bags take any.
    return weights[torch.where(places < bounds[-1], places - starts, 0).clamp(min=0)]


def _require_weights(weights: Tensor, longest: int) -> None:
    if longest > len(weights):
        raise ValueError(
            f"a bag has {longest} lookups: must have at most {len(weights)}, its position weights"
        )
