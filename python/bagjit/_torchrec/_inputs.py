"""Takes a collection's features out of a KeyedJaggedTensor, and names the one that is at fault."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from bagjit import _C
from bagjit._pytorch._arguments import BadIndexError
from bagjit._pytorch._torch_private import tell_compiler


class Inputs(NamedTuple):
    """The flat layout, in the collection's order of features."""

    indices: Tensor
    lengths: Tensor
    weights: Tensor | None
    batch_sizes: list[int]
    spans: list[int] | None = None  # each feature's indices, if padding may follow its last bag

    def lookups(self) -> list[int]:
        """How many indices each feature has."""
        return self.spans or _sums(self.lengths, self.batch_sizes)


def select(
    features: KeyedJaggedTensor, names: list[str], are_distinct: bool, weighted: bool
) -> Inputs:
    """As in TorchRec, a key that comes twice has its last values."""
    keys, indices, lengths = features.keys(), features.values(), features.lengths()
    weights = features.weights_or_none() if weighted else None
    order = None if are_distinct and keys == names else positions(keys, names, "the input")
    if weighted and weights is None:
        raise ValueError(f"feature {names[0]!r} has no weights, and the collection is weighted")
    if lengths.ndim != 1:
        lengths = lengths.reshape(-1)
    given = features.length_per_key_or_none()
    whole = Inputs(indices, lengths, weights, features.stride_per_key(), given)
    if not is_compiling():
        whole = _with_checked_sizes(whole, keys)
    if order is None:
        return whole

    if is_compiling():
        lookups = features.length_per_key()
        tell_compiler(sum(lookups) == indices.shape[0])
    elif min(lookups := whole.lookups()) < 0:
        _check_lengths(whole, keys)
    return Inputs(
        _reordered(indices, lookups, order),
        _reordered(lengths, whole.batch_sizes, order),
        None if weights is None else _reordered(weights, lookups, order),
        [whole.batch_sizes[position] for position in order],
        None if whole.spans is None else [lookups[position] for position in order],
    )


def without_padding(inputs: Inputs) -> Inputs:
    """A compiled graph keeps its sizes, and has some index in each place past the last bag."""
    indices, lengths, weights, batch_sizes, spans = inputs
    if spans is None:
        return inputs
    counts = torch.stack([own.sum() for own in lengths.split_with_sizes(batch_sizes)])
    padding = torch.tensor(spans, device="cpu") - counts
    places = torch.arange(indices.shape[0] if is_compiling() else int(counts.sum()), device="cpu")
    owners = torch.searchsorted(counts.cumsum(0), places, right=True)
    before = torch.nn.functional.pad(padding.cumsum(0), (1, 0))
    kept = (places + before[owners]).clamp(max=indices.shape[0] - 1)
    return Inputs(indices[kept], lengths, None if weights is None else weights[kept], batch_sizes)


def inverse_indices(
    features: KeyedJaggedTensor, names: list[str], batch_sizes: list[int]
) -> Tensor | None:
    """[F, B]: the bag that each sample takes from each feature. None if each has its own."""
    given = features.inverse_indices_or_none()
    if given is None or given[1].numel() == 0:
        if features.variable_stride_per_key():
            for name, size in zip(names, batch_sizes, strict=True):
                if size != batch_sizes[0]:
                    raise ValueError(
                        f"feature {name!r} has {size} bags and {names[0]!r} has {batch_sizes[0]}: "
                        "the input needs inverse_indices, to expand them to one batch"
                    )
        return None
    keys, inverse = given
    if inverse.ndim != 2 or len(inverse) != len(keys):
        raise ValueError(
            f"inverse_indices has shape {list(inverse.shape)}: must be [{len(keys)}, B], by key"
        )
    inverse = inverse[positions(keys, [name.split("@")[0] for name in names], "inverse_indices")]
    outside = (inverse < 0) | (inverse >= torch.tensor(batch_sizes, device="cpu")[:, None])
    if outside.any():
        feature, sample = outside.nonzero()[0].tolist()
        raise BadIndexError(
            f"feature {names[feature]!r} has the inverse index {int(inverse[feature, sample])} for "
            f"sample {sample}: must be in [0, {batch_sizes[feature]}), its bags"
        )
    return inverse  # type: ignore[no-any-return]


def positions(keys: Sequence[str], names: Sequence[str], where: str) -> list[int]:
    position_of = {key: position for position, key in enumerate(keys)}
    for name in names:
        if name not in position_of:
            raise KeyError(f"feature {name!r} is missing from {where}, whose keys are {list(keys)}")
    return [position_of[name] for name in names]


def check_values(inputs: Inputs, names: Sequence[str], rows: Sequence[int]) -> None:
    """What the kernels check, which know the features by position only."""
    _check_lengths(inputs, names)
    for name, own, count in zip(names, inputs.indices.split(inputs.lookups()), rows, strict=True):
        outside = own[(own < 0) | (own.long() >= count)]
        if len(outside):
            raise BadIndexError(
                f"feature {name!r} has the index {outside[0].item()}: "
                f"must be in [0, {count}), the rows of its table"
            ) from None


def _with_checked_sizes(inputs: Inputs, keys: Sequence[str]) -> Inputs:
    """It keeps its spans only if it is padded."""
    indices, lengths, weights, batch_sizes, spans = inputs
    if len(batch_sizes) != len(keys):
        raise ValueError(f"the input has {len(batch_sizes)} strides for the features {list(keys)}")
    if sum(batch_sizes) != lengths.shape[0]:
        raise _does_not_add_up("bags", batch_sizes, "lengths", len(lengths), keys)
    count = indices.shape[0]
    if _C.total(lengths) != count and lengths.sum().item() != count:
        _check_lengths(inputs, keys)
        counts = _sums(lengths, batch_sizes)
        if not spans or len(spans) != len(keys) or sum(spans) != count:
            raise _does_not_add_up("lengths", counts, "values", count, keys)
        for key, own, span in zip(keys, counts, spans, strict=True):
            if own > span:
                raise RuntimeError(
                    f"the lengths of feature {key!r} add up to {own}, "
                    f"past its length_per_key, {span}"
                )
    elif spans is not None:
        inputs = Inputs(indices, lengths, weights, batch_sizes)
    if weights is not None and weights.shape[0] != count:
        raise _does_not_add_up("lengths", inputs.lookups(), "weights", len(weights), keys)
    return inputs


def _does_not_add_up(
    what: str, sizes: Sequence[int], array: str, count: int, keys: Sequence[str]
) -> Exception:
    """Names the first feature that runs past the array's end, or else the last."""
    ends = list(itertools.accumulate(sizes))
    at = next((position for position, end in enumerate(ends) if end > count), len(keys) - 1)
    return RuntimeError(
        f"the {what} up to the end of feature {keys[at]!r} add up to {ends[at]}, "
        f"and the input has {count} {array}"
    )


def _check_lengths(inputs: Inputs, names: Sequence[str]) -> None:
    for name, own in zip(names, inputs.lengths.split(inputs.batch_sizes), strict=True):
        if len(own) and own.min() < 0:
            raise RuntimeError(
                f"feature {name!r} has the length {own.min().item()} for bag {int(own.argmin())}: "
                "must not be negative"
            ) from None


def _sums(lengths: Tensor, batch_sizes: list[int]) -> list[int]:
    if batch_sizes.count(batch_sizes[0]) == len(batch_sizes):
        return lengths.reshape(len(batch_sizes), batch_sizes[0]).sum(1).tolist()
    starts = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    return starts[[0, *itertools.accumulate(batch_sizes)]].diff().tolist()


def _reordered(array: Tensor, sizes: list[int], order: list[int]) -> Tensor:
    pieces = array.split_with_sizes(sizes)
    return torch.cat([pieces[position] for position in order])
