"""The sample weights of a feature that weighs its lookups by their positions."""

import torch
from torch import Tensor

from bagjit._plan import Form
from bagjit.nn._by_feature import Inputs
from bagjit.nn._layouts import bounds_of


def weights_by_position(weights: Tensor, inputs: Inputs, f: int, has_last_offset: bool) -> Tensor:
    """The weight of each of a feature's lookups. The collection refuses bags that are not sound."""
    indices = inputs.indices[f]
    offsets, lengths = (None if each is None else each[f] for each in inputs[1:3])
    if offsets is None and lengths is None:
        length = indices.shape[1] if indices.ndim == 2 else 1
        _require_weights(weights, length)
        return weights[:length].expand(indices.shape)
    form = Form.LENGTHS if offsets is None else Form.OFFSETS if has_last_offset else Form.STARTS
    bounds = bounds_of(indices, lengths if offsets is None else offsets, form)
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
