"""Many tables in one call."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from bagjit import _C
from bagjit._extension._native import is_watched
from bagjit._ids._maps import keys_of, signed
from bagjit._ids._translate import require_eager_or_compiled
from bagjit._operations._pool import attach
from bagjit._plan import Block, Feature, Form, Plan, encode, input_at
from bagjit._pytorch._handback import can_run
from bagjit._pytorch._packed_rows import table_of
from bagjit._pytorch._torch_private import has_global_hooks
from bagjit.nn._blame import blame
from bagjit.nn._layouts import NO_LIMIT, Flat, Given, flattened, lookups_of, without_bad_indices
from bagjit.nn._members import (
    MEMBERS,
    Member,
    Members,
    dtype_of,
    feature_of,
    known_members,
    members_of,
    pool_members,
    promoted,
    rows_of,
    takes_last_offset,
)
from bagjit.nn._names import in_order, named_features, table_list
from bagjit.nn._one_by_one import one_by_one
from bagjit.nn._onnx import held_in_onnx, is_one_node
from bagjit.nn._plain import has_own_forward, known_forwards
from bagjit.nn._shared import Shared, add_choices
from bagjit.nn._table_names import FAULTS

torch.fx.wrap("promoted")

# One tensor for all the features, or an entry for each.
Arrays = Tensor | Sequence[Tensor | None] | dict[str, Tensor]


class EmbeddingBagCollection(torch.nn.Module):
    """Pools several features in one call, and puts their outputs side by side.

    `tables` and `features` may be dictionaries by names. The `state_dict` and a model file keep the
    names, and a call may then give dictionaries by the features' names. An error in one feature's
    arrays has its name too. A table that has a hook or its own `forward` is called, and the
    features are then pooled one at a time.

    Args:
        tables: EmbeddingBags or Embeddings, ours or PyTorch's, quantized or dynamic, each with its
            own width, type, mode, padding and `max_norm`. An Embedding sums its bags.
            `scale_grad_by_freq` is refused.
        features: Each feature's position in `tables`, or its table's name, so features can share a
            table. The default is one feature for each.
        output_dtype: The default is the type that the tables' types promote to.
        skip_bad_indices: Whether an index outside its table is left out of its bag, and is no
            error.
    """

    skip_bad_indices = False  # for a collection that 0.1.0 pickled
    feature_names: tuple[str, ...] | None = None

    def __init__(
        self,
        tables: Iterable[torch.nn.Module] | Mapping[str, torch.nn.Module],
        features: Iterable[int | str] | Mapping[str, int | str] | None = None,
        *,
        output_dtype: torch.dtype | None = None,
        skip_bad_indices: bool = False,
    ) -> None:
        super().__init__()
        self.tables = table_list(tables)
        self.features, self.feature_names = named_features(self.tables, features)
        self.output_dtype = output_dtype
        self.skip_bad_indices = skip_bad_indices
        for position, table in enumerate(self.tables):
            if not isinstance(table, MEMBERS):
                raise TypeError(
                    f"tables[{position}] is a {type(table).__name__}: "
                    "must be an EmbeddingBag, an Embedding or a QuantizedEmbeddingBag"
                )
            if getattr(table, "scale_grad_by_freq", False):
                raise ValueError(f"tables[{position}]: a collection has no scale_grad_by_freq")
        if not self.features:
            raise ValueError("features is empty: a collection needs one or more")

    def forward(
        self,
        indices: Tensor | Sequence[Tensor] | dict[str, Tensor],
        offsets: Arrays | None = None,
        per_sample_weights: Arrays | None = None,
        *,
        lengths: Arrays | None = None,
        skipped: Tensor | None = None,
        shared: Shared | None = None,
    ) -> Tensor:
        """Returns [B, the sum of the features' widths]. `indices` has one of three layouts.

        - Flat, as in TorchRec: F * B bags, feature after feature, divided by F * B + 1 `offsets`
          or by F * B `lengths`.
        - [B, F]: one index for each sample and feature.
        - A list of F tensors. Each is [B], [B, L], or divided by its entry in a list of `lengths`
          or of `offsets`, which are those that its table takes.

        Args:
            indices: In one of these layouts, or a dictionary in place of the list.
            offsets: Where the bags start. In a list, a feature that has none gets None.
            per_sample_weights: They have the layout of the indices, and apply to the features that
                sum.
            lengths: The bags' lengths, in place of `offsets`.
            skipped: An int64 scalar, to which the number of skipped indices is added. Give each
                thread its own.
            shared: The features whose bags serve several samples, and are pooled once. Its entry
                for a feature is True for one bag that all take, or a tensor with each sample's bag,
                or None. In the first two layouts it is one tensor of [F, B], as TorchRec's
                `inverse_indices`, and the features have any equal number of bags.
        """
        if isinstance(indices, dict):
            named = indices, offsets, lengths, per_sample_weights, shared
            indices, offsets, lengths, per_sample_weights, shared = in_order(
                self.feature_names, named
            )
        known = None if is_watched() or has_global_hooks() else known_members(self._members)
        if results := known and self._directly(
            known[0], known[1], indices, offsets, lengths, per_sample_weights, shared
        ):
            count = int(results[-1]) if self.skip_bad_indices else 0
            if skipped is not None:
                _check_counter(skipped, self.skip_bad_indices)
            if not (count and results[0].requires_grad):  # backward takes no bad index
                if count and skipped is not None:
                    skipped.add_(count)
                return results[0]

        given = indices, offsets, lengths, per_sample_weights, shared
        if torch.compiler.is_compiling():  # a graph that broke in `try` would disable this function
            return self._with_checks(known, given, skipped)
        try:
            return self._with_checks(known, given, skipped)
        except FAULTS as error:
            self._blame(error, given)
            raise

    def _blame(self, error: Exception, given: Given) -> None:
        if self.feature_names is not None:
            own = self._by_feature()
            limits = [NO_LIMIT if self.skip_bad_indices else self._limit_of(each) for each in own]
            blame(error, self.feature_names, own, limits, given)

    def _with_checks(
        self, known: tuple[Members, Sequence[Tensor]] | None, given: Given, skipped: Tensor | None
    ) -> Tensor:
        modules = list(self._members)
        is_keyed = bool(known[0].keys) if known else any(keys_of(module) for module in modules)
        if is_keyed:
            require_eager_or_compiled(given[0])
        if not torch.compiler.is_compiling():
            for arrays in given:
                _C.require_values(*arrays if isinstance(arrays, list | tuple) else [arrays])
        flat = self._flat(given, skipped)
        known = (known or members_of(modules)) if can_run(*flat) else None
        if known is None or not can_run(*known[1]):
            dtype = self.output_dtype or promoted([dtype_of(m, table_of(m)) for m in modules])
            if flat.choices is None and is_one_node(modules):
                return held_in_onnx(
                    self._by_feature(), flat if self.skip_bad_indices else given, dtype
                )
            return self._one_by_one(flat, dtype)
        members, tables = known
        lookups = lookups_of(flat, tuple([members.features[at] for at in self.features]))
        dtype = self.output_dtype or members.dtype
        return pool_members(modules, members, tables, lookups, dtype, flat.choices)

    def extra_repr(self) -> str:
        return f"features={self.features}" + ", skip_bad_indices=True" * self.skip_bad_indices

    def __prepare_scriptable__(self) -> NoReturn:
        raise NotImplementedError(
            f"torch.jit.script cannot compile the {type(self).__name__}, whose forward is Python "
            "that TorchScript lacks: use torch.export or torch.jit.trace"
        )

    @property
    def _members(self) -> Iterable[Member]:
        return self._modules["tables"]._modules.values()  # type: ignore[union-attr, return-value]

    def _by_feature(self) -> list[Member]:
        modules = list(self._members)
        return [modules[position] for position in self.features]

    def _features(self) -> tuple[Feature, ...]:
        """Their poolings and paddings."""
        of_table = [feature_of(position, module) for position, module in enumerate(self._members)]
        return tuple(of_table[position] for position in self.features)

    def _directly(
        self,
        members: Members,
        tables: Sequence[Tensor],
        indices: Tensor | Sequence[Tensor],
        offsets: Arrays | None,
        lengths: Arrays | None,
        weights: Arrays | None,
        shared: Shared | None,
    ) -> tuple[Tensor, ...] | None:
        """The results, for input that the kernels take as it is. None leaves it to the checks."""
        bags, form = (offsets, Form.OFFSETS) if lengths is None else (lengths, Form.LENGTHS)
        if members.keys or members.capped or (offsets is not None and lengths is not None):
            return None
        tensors: list[Any] = list(tables)
        if by_feature := isinstance(indices, (list, tuple)):
            count = len(self.features)
            for own in indices, bags, weights:
                if own is not None and not (isinstance(own, (list, tuple)) and len(own) == count):
                    return None
                tensors += own or (None,) * count
        else:
            tensors += indices, bags, weights
            form = Form.COLUMNS if bags is None else form
        choices = (
            () if shared is None else add_choices(tensors, shared, len(self.features), by_feature)
        )
        if choices is None:
            return None
        key = (
            tuple(self.features),
            self.output_dtype,
            self.skip_bad_indices,
            by_feature,
            form,
            choices,
        )
        if (plan := members.plans.get(key)) is None:
            plan = members.plans[key] = self._plan(members, len(tables), by_feature, form, choices)
        return _C.pool(plan, tensors, attach)

    def _plan(
        self, members: Members, tables: int, by_feature: bool, form: int, choices: tuple[int, ...]
    ) -> str:
        """The tables are followed by each input's indices, their bags, weights and choices."""
        forms = [form]
        if by_feature:  # offsets are those that the feature's table takes
            are_given = [form == Form.LENGTHS or members.last_offsets[at] for at in self.features]
            forms = [form if is_given else Form.STARTS for is_given in are_given]
        count = len(forms)
        inputs = tuple(
            input_at(at, at + count, at + 2 * count, own) for at, own in enumerate(forms, tables)
        )
        features = tuple(members.features[position] for position in self.features)
        block = Block(self.output_dtype or members.dtype, features, inputs, choices=choices)
        tensors = tables + 3 * count + sum(at >= 0 for at in choices)
        return encode(Plan(tensors, tables, (block,), bool(self.skip_bad_indices)))

    def _flat(self, given: Given, skipped: Tensor | None) -> Flat:
        """The input in the flat layout, without the indices that are skipped."""
        indices, offsets, lengths, weights, shared = given
        if any(keys_of(table) for table in self._members):
            is_list = isinstance(indices, list | tuple)
            indices = [signed(own) for own in indices] if is_list else signed(indices)
        # A proxy of fx is no tensor, and may stand for any layout.
        is_flat = isinstance(indices, Tensor) and (offsets is not None or lengths is not None)
        if is_flat and skipped is None and shared is None and not self.skip_bad_indices:
            return Flat(indices, offsets, lengths, weights)
        modules = self._by_feature()
        flat = _flat(
            (indices, offsets, lengths, weights, shared),
            skipped,
            [feature.pooling for feature in self._features()],
            [takes_last_offset(module) for module in modules],
            [self._limit_of(module) for module in modules] if self.skip_bad_indices else None,
        )
        weights, choices = None if weights is None else flat[3], None if shared is None else flat[4]
        return Flat(flat[0], flat[1], flat[2], weights, choices)

    def _limit_of(self, module: Member) -> int:
        """A table's own forward may take indices beyond its rows, and hash them."""
        return NO_LIMIT if has_own_forward(module) or keys_of(module) else rows_of(module)

    def _one_by_one(self, flat: Flat, dtype: torch.dtype) -> Tensor:
        output = one_by_one(list(self._members), self._features(), flat, dtype)
        return output.to(self.output_dtype or promoted([output.dtype, dtype]))


known_forwards.add(EmbeddingBagCollection.forward)


def _check_counter(skipped: object, skips: bool) -> None:
    if not skips:
        raise ValueError("skipped was given, but the collection has skip_bad_indices=False")
    if not isinstance(skipped, Tensor) or skipped.dtype != torch.int64 or skipped.numel() != 1:
        raise TypeError("skipped: must be an int64 tensor of one element")


@torch.fx.wrap  # one node of an fx graph, so that its branches see each call's arguments
def _flat(
    given: Given,
    skipped: Tensor | None,
    poolings: Sequence[int],
    last_offsets: Sequence[bool],
    rows: Sequence[int] | None,
) -> Flat:
    """`rows` is given to skip the indices beyond them."""
    if skipped is not None:
        _check_counter(skipped, rows is not None)
    flat = flattened(given, poolings, last_offsets)
    return flat if rows is None else without_bad_indices(flat, rows, skipped)
