"""The module that an opened model file is."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from bagjit.nn._by_feature import Inputs, by_feature
from bagjit.nn._collection import Arrays, EmbeddingBagCollection
from bagjit.nn._members import takes_last_offset
from bagjit.nn._names import in_order
from bagjit.nn._plain import known_forwards
from bagjit.nn._shared import Shared
from bagjit.nn._table_names import FAULTS, reword
from bagjit.serving._position_weights import weights_by_position

_Result = TypeVar("_Result")


class FeatureInfo(NamedTuple):
    """One feature of a loaded model, as C++ has it in `FeatureColumns`."""

    name: str
    table: str
    pooling: Literal["sum", "mean", "max", "none"]
    keys: Literal["rows", "hashed", "ids"]
    rows: int  # that an index may name; for raw ids, the capacity
    first: int  # of its columns; for a sequence, its position among the sequences
    width: int
    weighted: bool  # whether it reads sample weights
    sequence: bool


def as_served(stored: Iterable[FeatureInfo]) -> tuple[FeatureInfo, ...]:
    """Gives a file's features their places. One that is unpooled, and no sequence, sums."""
    served, columns, sequences = [], 0, 0
    for own in stored:
        pooling = "sum" if own.pooling == "none" and not own.sequence else own.pooling
        first, weighted = sequences if own.sequence else columns, own.weighted and pooling == "sum"
        served.append(own._replace(pooling=pooling, first=first, weighted=weighted))
        sequences += own.sequence
        columns += 0 if own.sequence else own.width
    return tuple(served)


class Features(tuple[int, ...]):
    """Each feature's position in `tables`, as in any collection. A call describes them."""

    described: tuple[FeatureInfo, ...]

    def __call__(self) -> tuple[FeatureInfo, ...]:
        return self.described


class LoadedModel(EmbeddingBagCollection):
    """The collection of a model file's features, frozen and in eval mode.

    Attributes:
        version: The hash of all that the file holds.
        attachments: The bytes that were saved with the tables, by name.
        features: `features()` gives each one's name, table, pooling, keys, rows and columns.
        feature_names: The keys of a call's dictionaries.
        table_names: Those of `tables`, which lists a table again for each other pooling.
    """

    version: int
    attachments: Mapping[str, bytes] = {}  # for one that 0.2.0 pickled
    features: Features
    feature_names: tuple[str, ...]
    table_names: tuple[str, ...]
    # By the features' positions: those that sum without sample weights, and two other kinds.
    _unweighted: tuple[int, ...] = ()
    _sequences: tuple[int, ...] = ()
    _position_weights: Mapping[int, Tensor] = {}

    def forward(  # type: ignore[override]
        self,
        indices: Tensor | Sequence[Tensor] | dict[str, Tensor],
        offsets: Arrays | None = None,
        per_sample_weights: Arrays | None = None,
        *,
        lengths: Arrays | None = None,
        skipped: Tensor | None = None,
        shared: Shared | None = None,
    ) -> Tensor | tuple[Tensor, dict[str, Tensor]]:
        """Pools the features side by side. An error names the feature at fault.

        Args:
            indices: A dictionary by the features' names, or any layout of a collection.
            offsets: Where the bags start, in the same layout.
            per_sample_weights: A weight for each index. Only weighted features read theirs.
            lengths: The bags' lengths, in place of `offsets`.
            skipped: As in a collection.
            shared: The features whose bags serve several samples, as in a collection. A sequence
                cannot be one.

        Returns:
            [B, the pooled features' widths]. A model with sequences returns that and a dictionary,
            which has a row for each index of each sequence.
        """
        given = in_order(
            self.feature_names, (indices, offsets, lengths, per_sample_weights, shared)
        )
        is_unweighted = self._unweighted and per_sample_weights is not None
        if not (self._sequences or self._position_weights or is_unweighted):
            return super().forward(
                given[0], given[1], given[3], lengths=given[2], skipped=skipped, shared=given[4]
            )
        inputs = by_feature(self.feature_names, given)
        chosen = [f for f in range(len(self.features)) if f not in self._sequences]
        pooled = self._pooled(inputs, chosen, skipped)
        if not self._sequences:
            return pooled
        names = self.feature_names
        return pooled, {names[f]: self._named(self._rows, inputs, f) for f in self._sequences}

    def _named(self, work: Callable[[Inputs, int], _Result], inputs: Inputs, f: int) -> _Result:
        try:
            return work(inputs, f)
        except FAULTS as error:
            reword(error, f"feature {self.feature_names[f]!r}: ")
            raise

    @property
    def _treats_features_apart(self) -> bool:
        """Whether a plain collection of its tables would give other results."""
        return bool(self._unweighted or self._sequences or self._position_weights)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update(self._positions_by_key(prefix))

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        _, _, missing, _, errors = rest
        for key, own in self._positions_by_key(prefix).items():
            if (saved := state.pop(key, None)) is None:
                missing.append(key)
            elif saved.shape != own.shape:
                errors.append(f"{key} has shape {list(saved.shape)}: must have {list(own.shape)}")
            else:
                own.copy_(saved.detach())
        super()._load_from_state_dict(state, prefix, *rest)

    def _positions_by_key(self, prefix: str) -> dict[str, Tensor]:
        """They are no buffers, since a cast of the tables must leave them in fp32."""
        return {f"{prefix}position_weights_{f}": own for f, own in self._position_weights.items()}

    def _pooled(self, inputs: Inputs, chosen: list[int], skipped: Tensor | None) -> Tensor:
        if not chosen:
            return torch.empty(0, 0, dtype=self.output_dtype, device="cpu")
        indices, offsets, lengths, _, shared = inputs.of(chosen)
        weights = [self._named(self._weights, inputs, f) for f in chosen]
        some: Any = self
        if len(chosen) != len(self.features):
            some = object.__new__(EmbeddingBagCollection)
            vars(some).update(vars(self), features=tuple(self.features[f] for f in chosen))
            some.feature_names = tuple(self.feature_names[f] for f in chosen)
        pool: Any = EmbeddingBagCollection.forward
        output: Tensor = pool(
            some, indices, offsets, weights, lengths=lengths, skipped=skipped, shared=shared
        )
        return output

    def _weights(self, inputs: Inputs, f: int) -> Tensor | None:
        if f in self._position_weights:
            has_last = takes_last_offset(self.tables[self.features[f]])
            return weights_by_position(self._position_weights[f], inputs, f, has_last)
        return None if inputs.weights is None or f in self._unweighted else inputs.weights[f]

    def _rows(self, inputs: Inputs, f: int) -> Tensor:
        if inputs.shared is not None and not any(inputs.shared[f] is own for own in (None, False)):
            raise ValueError("shared: a sequence gives each of its lookups once")
        rows: Tensor = self.tables[self.features[f]](inputs.indices[f])
        return rows if self.output_dtype is None else rows.to(self.output_dtype)


known_forwards.add(LoadedModel.forward)
