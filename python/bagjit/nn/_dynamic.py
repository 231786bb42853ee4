"""Tables keyed by raw 64-bit ids."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Parameter

from bagjit._extension._ops import ops
from bagjit._ids import _changes, _strays
from bagjit._ids._data_parallel import MAP_BUFFER
from bagjit._ids._first_values import make_blank
from bagjit._ids._gradients import saving_rows
from bagjit._ids._lock import require_no_change_under_way
from bagjit._ids._maps import Hashing, IdMap, as_int64, keys_of
from bagjit._ids._saving import SavesKeys
from bagjit._ids._torchrec_tools import refuse_last_offset
from bagjit._ids._translate import NO_CAPTURE, require_eager_or_compiled, translated
from bagjit._operations._pool import pool
from bagjit._plan import UNPOOLED, Feature
from bagjit._pytorch._arguments import lookups_of_table, over_values, pooling_in
from bagjit.nn._plain import known_forwards
from bagjit.nn._scores import dot_of_dynamic


class DynamicTable(SavesKeys):
    """What the pooled and the unpooled module share."""

    id_map: IdMap | Hashing
    embedding_dim: int
    padding_idx: int | None
    norm_type: float
    sparse: bool
    scale_grad_by_freq: bool
    _loads_any_capacity = True

    def _build(
        self,
        keys: IdMap | Hashing,
        embedding_dim: int,
        padding_idx: int | None,
        _weight: Tensor | None,
        device: Any,
        dtype: Any,
        **settings: Any,
    ) -> None:
        capacity, weight = keys.capacity, _weight
        if weight is None:
            weight = torch.empty(capacity, embedding_dim, device=device, dtype=dtype)
        super().__init__(capacity, embedding_dim, _weight=weight, **settings)
        self.id_map = keys
        self.padding_idx = None if padding_idx is None else as_int64(padding_idx, "padding_idx")
        if _weight is None:
            self.reset_parameters()

    @property
    def capacity(self) -> int:
        return self.id_map.capacity

    def reset_parameters(self) -> None:
        """Forgets every id."""
        if type(self.weight) is torch.nn.Parameter and self.weight.is_cpu:
            ops.advise_huge_pages(self.weight.detach())
        self.id_map._reset(self.weight)

    def resize(self, capacity: int) -> None:
        """Gives the table another number of rows. Its gradient and optimizers' state follow.

        Args:
            capacity: If more ids have a row, the table evicts as many as it must.
        """
        _changes.resize(self, capacity)

    def assign(self, ids: Tensor, vectors: Tensor) -> None:
        """Sets rows by id, and restarts their optimizer state. New ids get a row at once.

        Args:
            ids: Of any shape. Where one repeats its last vector counts. The padding id is skipped.
            vectors: One for each id, so of shape `[*ids.shape, embedding_dim]`.
        """
        _changes.assign(self, ids, vectors, self.padding_idx)

    def remove(self, ids: Tensor) -> None:
        """Forgets these ids, and erases their rows, gradients and optimizer state.

        Args:
            ids: Of any shape. Unknown ones are skipped.
        """
        _changes.remove(self, ids)

    @classmethod
    def from_pretrained(cls, *arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError(
            f"{cls.__name__} has no from_pretrained, since a matrix does not tell each row's id: "
            "build the table, and call its assign(ids, vectors)"
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.id_map}"

    def __getstate__(self) -> Any:
        if isinstance(self.id_map, IdMap):
            require_no_change_under_way()
            _strays.require_no_strays_in_original(self)
            if hasattr(self, "weight"):  # a copy could not tell that a step has ended
                self.id_map._tracker.settle(self.weight)
        state = super().__getstate__()
        buffers = {name: buffer for name, buffer in self._buffers.items() if name != MAP_BUFFER}
        return state | {"_buffers": buffers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._show_map()

    def __del__(self) -> None:
        if not sys.is_finalizing():
            _strays.look_before_death_of(self)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "id_map":
            self._show_map()
        elif name == "weight" and isinstance(keys := keys_of(self), IdMap):
            is_computed = _strays.original_of(self) is not None
            if not is_computed:
                keys._tracker.note_other_weight(value)

    # Pruning and parametrizations take the weight away, and give it back, by these.

    def __delattr__(self, name: str) -> None:
        if name == "weight":
            _strays.require_no_strays(self)
            if "weight_orig" in self._parameters and isinstance(self.id_map, IdMap):
                self.id_map._tracker.watch.forget()  # its mask is about to be applied for good
        super().__delattr__(name)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        keys = keys_of(self)
        if name in ("weight_orig", "weight_v") and param is not None and isinstance(keys, IdMap):
            keys._tracker.require_own_rows(param)
        super().register_parameter(name, param)
        if name == "weight" and isinstance(keys, IdMap) and keys._tracker.watch.has_no_values():
            _strays.look_at(self)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self._show_map()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """No cast or move is for the map."""
        weight = self._parameters.get("weight")
        was_meta = weight is not None and weight.is_meta
        self._buffers.pop(MAP_BUFFER, None)
        try:
            super()._apply(fn, recurse)
        finally:
            self._show_map()
        if was_meta and isinstance(self.id_map, IdMap):
            make_blank(self.weight)  # `to_empty` leaves what might pass for an initialization
        return self

    def _show_map(self) -> None:
        """As a buffer, to tools that copy those with the parameters, such as AveragedModel."""
        if isinstance(keys := keys_of(self), IdMap):
            self.register_buffer(MAP_BUFFER, keys._tracker.state.buffer, persistent=False)
            _changes.tables[self] = None
            _strays.watch(self)
        else:
            self._buffers.pop(MAP_BUFFER, None)

    def __prepare_scriptable__(self) -> NoReturn:
        raise NotImplementedError(NO_CAPTURE)

    def dot(self, input: Tensor | None, query: Tensor, offsets: Tensor | None = None) -> Tensor:
        """`bagjit.functional.embedding_dot` with this table's rows and settings. It runs no hooks.

        Args:
            input: [..., K] raw ids, or flat ones with `offsets`, which are admitted as in a call.
                None scores the rows in use, in the order of `id_map.ids()`.
            query: [..., D], or [B, D] for B bags. The scores have its type.
            offsets: Where each query's indices start, if `input` is flat.
        """
        return dot_of_dynamic(self, input, query, offsets)

    def _look_up(self, input: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Tensor:
        if type(input) is not Tensor:  # a proxy has no shape to check
            require_eager_or_compiled(input)
        own, sparse, by_freq = self.__dict__, bool(self.sparse), bool(self.scale_grad_by_freq)
        pooling = pooling_in(own.get("mode", UNPOOLED), sparse, by_freq)
        feature = Feature(0, pooling, gradient=sparse, by_freq=by_freq, translated=True)
        call = lookups_of_table(
            feature, input, offsets, weights, own.get("include_last_offset", False)
        )
        call = translated([self], [self.id_map.capacity], call)
        if isinstance(self.id_map, IdMap) and torch.is_grad_enabled():
            return saving_rows(call.indices, weights, lambda: pool([self.weight], call)[0])
        return pool([self.weight], call)[0]


def _new_keys(
    capacity: int, hashed: bool, seed: int | None, init_std: float, *rules: Any
) -> IdMap | Hashing:
    if hashed and rules != (1, None, "recency", None, None):
        raise ValueError(
            "admit_after, admission_counters, eviction, half_life and expire_after need an id "
            "map, not hashed=True"
        )
    return Hashing(capacity, seed, init_std) if hashed else IdMap(capacity, seed, init_std, *rules)


class DynamicEmbeddingBag(DynamicTable, torch.nn.EmbeddingBag):
    """An EmbeddingBag that takes any 64-bit ids, and gives up to `capacity` of them a row each.

    In training mode an id gets a row when it is seen for the `admit_after`-th time, and another id
    makes room. A call without gradients evicts none, and a frozen table admits none. An id without
    a row reads as zeros. The arguments that are not listed are EmbeddingBag's.

    Args:
        capacity: The number of rows.
        padding_idx: A raw id, which never gets a row.
        hashed: Keep no map: ids are folded into the rows, and may share one.
        admit_after: With 3, an id gets a row the third time it is seen.
        admission_counters: How many waiting ids are counted at once.
        eviction: "recency" evicts the least recently used id, and "frequency" the least counted.
        half_life: Count each id's lookups, and halve the counts once in so many steps. Eviction by
            frequency has 1,000 by default.
        expire_after: An id loses its row after so many steps without a lookup.
        seed: With the id, it decides a new row's values.
        init_std: Their standard deviation.
    """

    def __init__(
        self,
        capacity: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        *,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        hashed: bool = False,
        admit_after: int = 1,
        admission_counters: int | None = None,
        eviction: str = "recency",
        half_life: int | None = None,
        expire_after: int | None = None,
        seed: int | None = None,
        init_std: float = 1.0,
        device: Any = None,
        dtype: Any = None,
        _weight: Tensor | None = None,
    ) -> None:
        rules = admit_after, admission_counters, eviction, half_life, expire_after
        self._build(
            _new_keys(capacity, hashed, seed, init_std, *rules),
            *(embedding_dim, padding_idx, _weight, device, dtype),
            max_norm=max_norm,
            norm_type=norm_type,
            scale_grad_by_freq=scale_grad_by_freq,
            mode=mode,
            sparse=sparse,
            include_last_offset=include_last_offset,
        )

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        if offsets is not None and not self.include_last_offset:
            refuse_last_offset(self)
        return self._look_up(input, offsets, per_sample_weights)


class DynamicEmbedding(DynamicTable, torch.nn.Embedding):
    """A DynamicEmbeddingBag with no pooling. The padding id reads as zeros."""

    def __init__(
        self,
        capacity: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        *,
        hashed: bool = False,
        admit_after: int = 1,
        admission_counters: int | None = None,
        eviction: str = "recency",
        half_life: int | None = None,
        expire_after: int | None = None,
        seed: int | None = None,
        init_std: float = 1.0,
        device: Any = None,
        dtype: Any = None,
        _weight: Tensor | None = None,
    ) -> None:
        rules = admit_after, admission_counters, eviction, half_life, expire_after
        self._build(
            _new_keys(capacity, hashed, seed, init_std, *rules),
            *(embedding_dim, padding_idx, _weight, device, dtype),
            max_norm=max_norm,
            norm_type=norm_type,
            scale_grad_by_freq=scale_grad_by_freq,
            sparse=sparse,
        )

    def forward(self, input: Tensor) -> Tensor:
        return over_values(lambda ids: self._look_up(ids, None, None), input)


known_forwards.update((DynamicEmbeddingBag.forward, DynamicEmbedding.forward))
