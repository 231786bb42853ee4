"""Many tables in one call."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NoReturn, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bagjit import _C, functional
from bagjit._extension._native import is_watched
from bagjit._ids._gradients import saving_rows
from bagjit._ids._maps import IdMap, keys_of, signed
from bagjit._ids._translate import require_eager_or_compiled, translated
from bagjit._operations._checks import after_checks, check_lookups, renorm
from bagjit._operations._pool import attach, pool
from bagjit._plan import SUM, Block, Feature, Form, Lookups, Plan, encode, input_at
from bagjit._pytorch._handback import FLOATS, can_run, features_apart, with_guarded_bags
from bagjit._pytorch._packed_rows import table_of
from bagjit._pytorch._torch_private import forward_pre_hooks, has_global_hooks
from bagjit.nn._blame import blame
from bagjit.nn._layouts import NO_LIMIT, Flat, flattened, is_flat, lookups_of, without_bad_indices
from bagjit.nn._members import (
    MEMBERS,
    FloatTable,
    Member,
    Members,
    dtype_of,
    feature_of,
    has_bags,
    known_members,
    members_of,
    promoted,
    rows_of,
    takes_last_offset,
)
from bagjit.nn._names import in_order, named_features, table_list
from bagjit.nn._onnx import held_in_onnx, is_one_node
from bagjit.nn._plain import are_plain, has_own_forward, known_forwards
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
            named = in_order(
                self.feature_names, indices, offsets, lengths, per_sample_weights, shared
            )
            indices, offsets, lengths, per_sample_weights, shared = named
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

        given = indices, offsets, lengths, per_sample_weights
        try:
            return self._with_checks(known, given, skipped, shared)
        except FAULTS as error:
            self._blame(error, *given, shared)
            raise

    def _blame(self, error: Exception, *given: Any) -> None:
        if self.feature_names is not None and not torch.compiler.is_compiling():
            modules = list(self._members)
            own = [modules[position] for position in self.features]
            limits = [NO_LIMIT if self.skip_bad_indices else self._limit_of(each) for each in own]
            blame(error, self.feature_names, own, limits, *given)

    def _with_checks(
        self,
        known: tuple[Members, Sequence[Tensor]] | None,
        given: tuple[Any, Any, Any, Any],
        skipped: Tensor | None,
        shared: Shared | None,
    ) -> Tensor:
        modules = list(self._members)
        is_keyed = bool(known[0].keys) if known else any(keys_of(module) for module in modules)
        if is_keyed:
            require_eager_or_compiled(given[0])
        if not torch.compiler.is_compiling():
            for arrays in *given, shared:
                _C.require_values(*arrays if isinstance(arrays, list | tuple) else [arrays])
        flat, choices = self._flat(*given, skipped, shared)
        known = (known or members_of(modules)) if can_run(*flat, choices) else None
        if known is None or not can_run(*known[1]):
            if choices is None and is_one_node(modules):
                dtype = self.output_dtype or promoted([dtype_of(m, table_of(m)) for m in modules])
                own = [modules[position] for position in self.features]
                return held_in_onnx(own, flat if self.skip_bad_indices else given, dtype)
            return self._one_by_one(*flat, choices)
        members, tables = known
        features = tuple([members.features[position] for position in self.features])
        dtype = self.output_dtype or members.dtype
        return _pool(modules, members, tables, lookups_of(*flat, features), dtype, choices)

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

    def _flat(
        self,
        indices: Any,
        offsets: Any,
        lengths: Any,
        weights: Any,
        skipped: Any,
        shared: Any = None,
    ) -> tuple[Flat, Tensor | None]:
        """The input in the flat layout, without the indices that are skipped, and its choices."""
        if any(keys_of(table) for table in self._members):
            is_list = isinstance(indices, list | tuple)
            indices = [signed(own) for own in indices] if is_list else signed(indices)
        is_ready = skipped is None and shared is None and not self.skip_bad_indices
        if is_ready and is_flat(indices, offsets, lengths):
            return (indices, offsets, lengths, weights), None
        tables = list(self._members)
        modules = [tables[position] for position in self.features]
        flat = _flat(
            (indices, offsets, lengths, weights, shared),
            skipped,
            [feature.pooling for feature in self._features()],
            [takes_last_offset(module) for module in modules],
            [self._limit_of(module) for module in modules] if self.skip_bad_indices else None,
        )
        arrays = flat[0], flat[1], flat[2], None if weights is None else flat[3]
        return arrays, None if shared is None else flat[4]

    def _limit_of(self, module: Member) -> int:
        """A table's own forward may take indices beyond its rows, and hash them."""
        return NO_LIMIT if has_own_forward(module) or keys_of(module) else rows_of(module)

    def _one_by_one(
        self,
        indices: Tensor,
        offsets: Tensor | None,
        lengths: Tensor | None,
        weights: Tensor | None,
        choices: Tensor | None,
    ) -> Tensor:
        """Calls each table that has more to run than its sums, or all if the kernels cannot run."""
        modules = list(self._members)
        on_kernels = can_run(indices, offsets, lengths, weights)
        features = self._features()
        # A table's own forward may take indices beyond its rows, and hash them.
        rows = [rows_of(module) if are_plain([module]) else None for module in modules]
        calls = _split(
            indices, offsets, lengths, weights, [tuple(own) for own in features], rows, choices
        )
        dtype = self.output_dtype or promoted([dtype_of(m, table_of(m)) for m in modules])
        if on_kernels and any(isinstance(keys_of(module), IdMap) for module in modules):
            _require_room(modules, lookups_of(indices, offsets, lengths, weights, features))
        outputs = []
        for position, feature in enumerate(features):
            module, call = modules[feature.table], calls[position]
            own_weights = call[2] if weights is not None and feature.pooling == SUM else None
            if on_kernels and (known := members_of([module])) and can_run(*known[1]):
                own = Lookups(call[0], call[1], own_weights, Form.OFFSETS, known[0].features)
                outputs.append(_pool([module], *known, own, dtype))
                continue
            arguments = [call[0]]
            if is_bag := has_bags(module):
                arguments.append(call[1] if takes_last_offset(module) else call[1][:-1])
                if own_weights is not None:
                    arguments.append(_sample_weights_for(table_of(module), own_weights))
            with _OurFunction() if on_kernels or torch.jit.is_tracing() else nullcontext():
                output = module(*arguments)
            outputs.append(output if is_bag else _summed(output, call[1], own_weights))
        output = torch.cat(outputs if choices is None else _chosen(outputs, choices), dim=1)
        return output.to(self.output_dtype or promoted([output.dtype, dtype]))


known_forwards.add(EmbeddingBagCollection.forward)


class _OurFunction(TorchFunctionMode):
    """Runs PyTorch's tables as ours, so that a hook or a tracer changes no sum and no step."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.nn.functional.embedding_bag:
            func = functional.embedding_bag
        elif func is torch.nn.functional.embedding:
            func = functional.embedding
        return func(*args, **(kwargs or {}))


def _pool(
    modules: list[Member],
    members: Members,
    tables: Sequence[Tensor],
    lookups: Lookups,
    dtype: torch.dtype,
    choices: Tensor | None = None,
) -> Tensor:
    if dtype not in FLOATS:  # before any table changes
        raise RuntimeError(f"output_dtype = {dtype}: must be a float type")
    if members.keys or members.capped:
        rows = [tables[max(own.table, own.row_map)].shape[0] for own in members.features]
    if choices is not None and (IdMap in members.keys or _has_max_norm(modules)):
        choices = after_checks(choices, [_check_bags(lookups, choices)])
    if members.keys:
        lookups = translated(modules, rows, lookups)
    if members.capped:
        check = check_lookups(rows, lookups)
        lookups = lookups._replace(indices=after_checks(lookups.indices, [check]))
        for indices, offsets, _, form, ((at, *_),) in features_apart(lookups):
            if at in members.capped:
                module = cast(FloatTable, modules[at])
                max_norm = cast(float, module.max_norm)
                renorm(tables[at], indices, offsets, form, max_norm, module.norm_type)
    if IdMap in members.keys:
        saved = lookups.indices, lookups.sample_weights
        return saving_rows(*saved, lambda: pool(tables, lookups, dtype, choices)[0])
    return pool(tables, lookups, dtype, choices)[0]


def _has_max_norm(modules: list[Member]) -> bool:
    return any(vars(module).get("max_norm") is not None for module in modules)


def _check_bags(lookups: Lookups, choices: Tensor | None) -> Tensor:
    """Raises for a bad offset or choice, before any table changes."""
    any_rows = lookups._replace(indices=torch.zeros_like(lookups.indices))
    return check_lookups([1] * (1 + max(f.table for f in lookups.features)), any_rows, choices)


def _require_room(modules: list[Member], lookups: Lookups) -> None:
    """So that no table admits ids before a later one refuses its own, where those are known."""
    if any(has_own_forward(module) or forward_pre_hooks(module) for module in modules):
        return
    if can_run(*map(table_of, modules)):
        translated(modules, [rows_of(module) for module in modules], lookups, only_checks=True)


def _check_counter(skipped: object, skips: bool) -> None:
    if not skips:
        raise ValueError("skipped was given, but the collection has skip_bad_indices=False")
    if not isinstance(skipped, Tensor) or skipped.dtype != torch.int64 or skipped.numel() != 1:
        raise TypeError("skipped: must be an int64 tensor of one element")


# Each of the rest is one node of an fx graph, so that its branches see each call's arguments.


@torch.fx.wrap
def _flat(
    arrays: Sequence[Any],
    skipped: Tensor | None,
    poolings: Sequence[int],
    last_offsets: Sequence[bool],
    rows: Sequence[int] | None,
) -> tuple[Any, ...]:
    """The flat arrays, and then the choices. `rows` is given to skip the indices beyond them."""
    if skipped is not None:
        _check_counter(skipped, rows is not None)
    indices, offsets, lengths, weights, shared = arrays
    flat, choices = flattened(indices, offsets, lengths, weights, poolings, last_offsets, shared)
    return *(flat if rows is None else without_bad_indices(flat, rows, skipped)), choices


@torch.fx.wrap
def _chosen(outputs: list[Tensor], choices: Tensor | None) -> list[Tensor]:
    """Each feature's pooled bags are a table, in which each sample looks up one row."""
    if choices is None:
        return outputs
    return [functional.embedding(choices[f].long(), own) for f, own in enumerate(outputs)]


@torch.fx.wrap
def _summed(rows: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
    """The bags of what an Embedding returned."""
    return functional.embedding_bag(
        torch.arange(rows.shape[0], device=rows.device),
        rows,
        offsets.long(),
        mode="sum",
        per_sample_weights=_sample_weights_for(rows, weights),
        include_last_offset=True,
    )


@torch.fx.wrap
def _split(
    indices: Tensor,
    offsets: Tensor | None,
    lengths: Tensor | None,
    weights: Tensor | None,
    features: Sequence[Sequence[int]],
    rows: Sequence[int | None],
    choices: Tensor | None,
) -> list[Any]:
    """Each feature's indices, B + 1 offsets and sample weights. `rows` bounds the indices."""
    lookups = lookups_of(
        indices, offsets, lengths, weights, tuple(Feature(*own) for own in features)
    )
    if not can_run(*lookups[:3]):
        return features_apart(with_guarded_bags(lookups))
    # Slices would hide bad offsets, and an early table's `max_norm` would act before a late error.
    checks = [_check_bags(lookups, choices)]
    apart = features_apart(lookups)
    for own in apart:
        (feature,) = own.features
        if (count := rows[feature.table]) is not None:
            checks.append(
                check_lookups([count], own._replace(features=(feature._replace(table=0),)))
            )
    return [own._replace(indices=after_checks(own.indices, checks)) for own in apart]


@torch.fx.wrap
def _sample_weights_for(table: Tensor, weights: Tensor | None) -> Tensor | None:
    """PyTorch's operators take the table's type only."""
    if weights is None or not table.is_floating_point() or can_run(table, weights):
        return weights
    return weights.to(table.dtype)
