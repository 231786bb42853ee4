"""The `forward` of a converted collection.

What a single call cannot do goes to TorchRec's own `forward`, which calls each converted table:
hooks on the tables, fx, script and trace, and tensors that are not on the CPU.
"""

import functools
import types
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import torch
import torchrec
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.utils.rnn import pad_sequence
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from bagjit import _torchrec
from bagjit._ids._maps import keys_of
from bagjit._operations._pool import pool
from bagjit._plan import SUM, Feature, Form, Lookups
from bagjit._pytorch._handback import can_run
from bagjit._torchrec._inputs import Inputs, check_values, inverse_indices, select, without_padding
from bagjit._torchrec._sequences import look_up
from bagjit.nn import EmbeddingBagCollection
from bagjit.nn._members import MEMBERS, Member, rows_of, takes_last_offset

Collection: TypeAlias = torchrec.EmbeddingBagCollection | torchrec.EmbeddingCollection
Output: TypeAlias = KeyedTensor | dict[str, JaggedTensor]


def _in_place_of(cls: Any) -> Any:
    """A `forward` whose source and globals are those of `cls`, so TorchScript compiles that one."""

    def forward(self: Any, features: Any) -> Any:
        return self._call(self.plain, features)

    method = types.FunctionType(forward.__code__, cls.forward.__globals__)
    return functools.update_wrapper(method, cls.forward)


class Forward:
    """`plain` is a copy of the collection that shares its tables.

    The collection holds the bound method `forward`, which pickle and deepcopy can follow.
    """

    forward: Any
    sharded: Any = None

    def __init__(self, plain: Collection) -> None:
        self.plain = plain
        by_table = plain._feature_names
        self.names = [name for names in by_table for name in names]
        self.are_distinct = len(set(self.names)) == len(self.names)
        self.features = tuple(table for table, names in enumerate(by_table) for _ in names)

    def _call(self, plain: Collection, features: KeyedJaggedTensor) -> Output:
        """`torch.compile` starts only at a function that is given a tensor or a module."""
        if not isinstance(features, KeyedJaggedTensor):
            features = maybe_td_to_kjt(features, None)
        if isinstance(features, KeyedJaggedTensor) and self._takes(features):
            output = self._in_one_call(features)
            if output is not None:
                return output
        self._require_callable_tables()
        return plain.forward(features)

    def __reduce__(self) -> tuple[Any, ...]:
        return _torchrec.forward_v1, (self.plain, self.sharded)

    def tables(self) -> Any:
        """The ModuleDict."""
        raise NotImplementedError

    def _takes(self, features: KeyedJaggedTensor) -> bool:
        values = features.values()
        return bool(self.names) and can_run(values) and values.ndim == 1

    def _in_one_call(self, features: KeyedJaggedTensor) -> Output | None:
        """None if a table has to be called."""
        raise NotImplementedError

    def _require_callable_tables(self) -> None:
        """Raises if TorchRec's own `forward` would misread what a table returns."""

    def _check_values(self, inputs: Inputs) -> None:
        if any(map(keys_of, self.tables().values())):
            return  # any value is an id
        rows = self._rows()
        check_values(inputs, self.names, [rows[table] for table in self.features])

    def _rows(self) -> list[int]:
        return [rows_of(table) for table in self.tables().values()]


class PooledForward(Forward):
    """Of an EmbeddingBagCollection."""

    forward = _in_place_of(torchrec.EmbeddingBagCollection)

    def __init__(self, plain: Collection) -> None:
        super().__init__(plain)
        self._collection = _Collection(plain, self.features)

    def tables(self) -> Any:
        return self.plain.embedding_bags

    def _takes(self, features: KeyedJaggedTensor) -> bool:
        if is_compiling() and (
            features.variable_stride_per_key() or features.inverse_indices_or_none() is not None
        ):
            return False
        return super()._takes(features)

    def _require_callable_tables(self) -> None:
        for name, table in self.tables().items():
            if not _takes_torchrecs_offsets(table):
                raise NotImplementedError(
                    f"table {name!r} must be an EmbeddingBag with include_last_offset=True: "
                    "TorchRec's own forward has to call it here, with B + 1 offsets"
                )

    def _read(self, features: KeyedJaggedTensor) -> tuple[Inputs, Tensor | None]:
        if weighted := self.plain._is_weighted:
            for name, table in self.tables().items():
                if getattr(table, "mode", "sum") != "sum":
                    raise NotImplementedError(
                        f"table {name!r} has mode={table.mode!r}: a weighted collection only sums"
                    )
        inputs = without_padding(select(features, self.names, self.are_distinct, weighted))
        return inputs, inverse_indices(features, self.names, inputs.batch_sizes)

    def _in_one_call(self, features: KeyedJaggedTensor) -> Output | None:
        inputs, inverse = self._read(features)
        indices, lengths, weights, batch_sizes, _ = inputs
        if inverse is not None:  # empty bags give all the features one batch size
            lengths = pad_sequence(list(lengths.split(batch_sizes)), batch_first=True).view(-1)
        # TorchRec sums a bag's gradients over its samples first, and so trains on the distinct
        # bags alone. The backward of shared bags does the work of the repeated batch.
        sums_first = inverse is not None and self._trains(weights)
        try:
            pooled: Any = self._collection.forward(
                indices, None, weights, lengths=lengths, shared=None if sums_first else inverse
            )
        except (IndexError, RuntimeError, ValueError):
            self._check_values(inputs)
            raise
        if pooled is not None and inverse is not None and sums_first:
            pooled = expanded(pooled.split(self.plain._lengths_per_embedding, dim=1), inverse)
        return None if pooled is None else self._result(pooled)

    def _trains(self, weights: Tensor | None) -> bool:
        if not torch.is_grad_enabled():
            return False
        tensors = weights, *self.tables().parameters()
        return any(tensor is not None and tensor.requires_grad for tensor in tensors)

    def _result(self, pooled: Tensor) -> KeyedTensor:
        return KeyedTensor(self.plain._embedding_names, self.plain._lengths_per_embedding, pooled)


class SequenceForward(Forward):
    """Of an EmbeddingCollection."""

    forward = _in_place_of(torchrec.EmbeddingCollection)

    def tables(self) -> Any:
        return self.plain.embeddings

    def _takes(self, features: KeyedJaggedTensor) -> bool:
        # The sizes of the outputs depend on the lengths, which TorchRec explains to the compiler.
        return not is_compiling() and super()._takes(features)

    def _in_one_call(self, features: KeyedJaggedTensor) -> Output | None:
        inputs = select(features, self.names, self.are_distinct, weighted=False)
        if len(inputs.lengths) and inputs.lengths.min() < 0:  # the kernels do not see them
            self._check_values(inputs)
        lookups = inputs.lookups()
        try:
            rows = look_up(self.tables().values(), self.features, inputs.indices, lookups)
        except (IndexError, RuntimeError, ValueError):
            self._check_values(inputs)
            raise
        return None if rows is None else self._result(rows, inputs, lookups)

    def _result(self, rows: Sequence[Tensor], inputs: Inputs, lookups: list[int]) -> Output:
        names = [name for names in self.plain._embedding_names_by_table for name in names]
        lengths = inputs.lengths.split_with_sizes(inputs.batch_sizes)
        indices: Sequence[Tensor | None] = [None] * len(names)
        if self.plain._need_indices:
            indices = inputs.indices.split_with_sizes(lookups)
        return {
            name: JaggedTensor(*arrays)
            for name, *arrays in zip(names, rows, indices, lengths, strict=True)
        }


class _Collection(EmbeddingBagCollection):
    """Our collection, over whichever tables TorchRec's holds at the time of a call."""

    def __init__(self, plain: Collection, features: tuple[int, ...]) -> None:
        torch.nn.Module.__init__(self)
        self.features, self.output_dtype = features, torch.float32
        vars(self)["plain"] = plain  # a submodule is slow to read

    @property
    def _members(self) -> Iterable[Member]:
        return self.plain._modules["embedding_bags"]._modules.values()  # type: ignore[union-attr, return-value]

    def _one_by_one(self, *flat: Any) -> Any:
        """Left to TorchRec where it can be, so that hooks get the arguments that they know."""
        if all(map(_takes_torchrecs_offsets, self._members)):
            return None
        return super()._one_by_one(*flat)


def _takes_torchrecs_offsets(table: torch.nn.Module) -> bool:
    return not isinstance(table, MEMBERS) or takes_last_offset(table)


def expanded(blocks: Sequence[Tensor], inverse: Tensor) -> Tensor:
    """Each feature's pooled bags are a table, in which each sample looks up one row."""
    features = tuple(Feature(position, SUM) for position in range(len(blocks)))
    offsets = torch.arange(inverse.numel() + 1, device="cpu")
    lookups = Lookups(inverse.reshape(-1), offsets, None, Form.OFFSETS, features)
    return pool(blocks, lookups, torch.float32)[0]
