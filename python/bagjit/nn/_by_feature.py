"""A collection's arrays with an entry for each feature, from any of its layouts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bagjit._plan import SUM
from bagjit._pytorch._arguments import check_sample_weights, require_tensor
from bagjit.nn._shared import flat_choices


class BadBagsError(RuntimeError):
    """In flat offsets or lengths. It names the first feature that they fail."""


class Inputs(NamedTuple):
    indices: Sequence[Tensor]
    offsets: Sequence[Tensor | None] | None
    lengths: Sequence[Tensor | None] | None
    weights: Sequence[Tensor | None] | None
    shared: Sequence[Tensor | bool | None] | None


def by_feature(
    names: Sequence[str], indices: Any, offsets: Any, lengths: Any, weights: Any, shared: Any
) -> Inputs:
    count = len(names)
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
    require_tensor("indices", indices)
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
    own_lengths = _lengths_by_feature(names, indices, offsets, lengths)
    sizes = own_lengths.sum(1).tolist()
    return Inputs(
        indices[: sum(sizes)].split(sizes),
        None,
        own_lengths.unbind(),
        None if weights is None else weights[: sum(sizes)].split(sizes),
        choices,
    )


def _lengths_by_feature(
    names: Sequence[str], indices: Tensor, offsets: Any, lengths: Any
) -> Tensor:
    count = len(names)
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
    is_bad = (own < 0) | (own > len(indices)) | (own.cumsum(0) > len(indices))
    starts_late = extra and bags[0] != 0
    if starts_late or is_bad.any():
        feature = 0 if starts_late else int(is_bad.nonzero()[0]) // (len(own) // count)
        raise BadBagsError(
            f"feature {names[feature]!r}: {name}: its bags must start at 0, never run backwards, "
            f"and end within the {len(indices)} indices"
        )
    return own.view(count, len(own) // count)
