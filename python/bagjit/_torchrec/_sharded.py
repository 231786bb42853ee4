"""The `forward` of a collection whose tables are shards.

The input is read inside the step, so that a fault on one rank is raised on all.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from bagjit._pytorch._torch_private import never_compiled
from bagjit._torchrec._forward import (
    Collection,
    Forward,
    Output,
    PooledForward,
    SequenceForward,
    expanded,
)
from bagjit._torchrec._inputs import select

_Features = list[tuple[Tensor, Tensor, Tensor | None]]  # each one's indices, lengths and weights


class _Sharded(Forward):
    def __init__(self, plain: Collection, sharded: Any) -> None:
        super().__init__(plain)
        self.sharded = sharded

    def _call(self, plain: Collection, features: KeyedJaggedTensor) -> Output:
        self.sharded._refuse_capture(features)
        return self._across_ranks(maybe_td_to_kjt(features, None))

    def _across_ranks(self, features: KeyedJaggedTensor) -> Output:
        raise NotImplementedError

    def _rows(self) -> list[int]:
        return [shard.num_embeddings for shard in self.sharded.tables]


class ShardedPooledForward(_Sharded, PooledForward):
    @never_compiled
    def _across_ranks(self, features: KeyedJaggedTensor) -> Output:
        inverse = None

        def split_batch() -> tuple[_Features, Tensor | None]:
            nonlocal inverse
            inputs, inverse = self._read(_checked(features))
            self._check_values(inputs)
            lookups = inputs.lookups()
            weights: Sequence[Tensor | None] = [None] * len(lookups)
            if inputs.weights is not None:
                weights = inputs.weights.detach().split_with_sizes(lookups)
            lengths = inputs.lengths.split(inputs.batch_sizes)
            return list(
                zip(inputs.indices.split(lookups), lengths, weights, strict=True)
            ), inputs.weights

        if not isinstance(features, KeyedJaggedTensor) or not features.inverse_indices_or_none():
            return self._result(self.sharded._run(split_batch))
        blocks = self.sharded._run(split_batch, apart=True)
        return self._result(torch.cat(blocks, 1) if inverse is None else expanded(blocks, inverse))


class ShardedSequenceForward(_Sharded, SequenceForward):
    @never_compiled
    def _across_ranks(self, features: KeyedJaggedTensor) -> Output:
        inputs: Any = None

        def split_batch() -> tuple[_Features, None]:
            nonlocal inputs
            inputs = select(_checked(features), self.names, self.are_distinct, weighted=False)
            self._check_values(inputs)
            by_feature = inputs.indices.split(inputs.lookups())
            return [(own, torch.ones_like(own), None) for own in by_feature], None

        # Views of one tensor could not be changed in place, as TorchRec's outputs can.
        rows = [block.clone() for block in self.sharded._run(split_batch, apart=True)]
        return self._result(rows, inputs, inputs.lookups())


def _checked(features: object) -> KeyedJaggedTensor:
    if not isinstance(features, KeyedJaggedTensor):
        raise TypeError(f"features is a {type(features).__name__}: must be a KeyedJaggedTensor")
    values = features.values()
    if values.ndim != 1 or values.is_floating_point() or values.dtype == torch.bool:
        raise RuntimeError(
            f"the input's values are {values.dtype} of shape {list(values.shape)}: "
            "must be integers in 1 dimension"
        )
    return features
