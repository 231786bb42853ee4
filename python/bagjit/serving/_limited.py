"""A model file that is served from disk, within a memory limit."""

import functools
import json
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor

from bagjit import _C
from bagjit._operations._dot import over_queries
from bagjit.nn._collection import Arrays
from bagjit.nn._layouts import Given, bounds_of
from bagjit.nn._members import promoted
from bagjit.nn._shared import Shared
from bagjit.serving._limited_inputs import Interface, floats_as, integers
from bagjit.serving._loaded import FeatureInfo, as_served

# In the order of C++'s Format.
FLOATS = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp64": torch.float64,
}
_MOST_HEADER_BYTES = 32 << 20
_Indices = Tensor | Sequence[Tensor] | dict[str, Tensor]
_Output = Tensor | tuple[Tensor, dict[str, Tensor]]
_Result = TypeVar("_Result")


class CacheCounts(NamedTuple):
    """Of the lookups in tables that are on disk, since the model was loaded."""

    hits: int
    misses: int
    bytes_read: int
    changed_share: float  # of the room for rows that deltas have changed


class LimitedModel(torch.nn.Module):
    """What `load` returns for a `memory_limit`. It is called as a `LoadedModel` is.

    It holds no tensors. Any number of threads may call it, even during an `update`.

    Attributes:
        feature_names: The keys of a call's dictionaries.
        output_dtype: That of the pooled output.
    """

    def __init__(self, path: bytes, memory_limit: int, output_dtype: torch.dtype | None) -> None:
        super().__init__()
        if isinstance(memory_limit, bool) or not 0 < operator.index(memory_limit) < 2**63:
            raise ValueError(f"memory_limit = {memory_limit}: must be a positive number of bytes")
        if output_dtype is not None and output_dtype not in FLOATS.values():
            raise ValueError(f"output_dtype = {output_dtype}: must be a float type")
        try:
            header = _description(path)
            features: list[dict[str, Any]] = header["features"]
            dtypes = [FLOATS.get(table["format"], torch.float32) for table in header["tables"]]
            self._described = as_served(
                _described(f, header["tables"][f["table"]]) for f in features
            )
        except (LookupError, OSError, TypeError, ValueError):
            _C.open_limited_model(path, memory_limit, 0, None)  # which names the fault
            raise
        self.feature_names = tuple(each.name for each in self._described)
        self.output_dtype = output_dtype or promoted(dtypes or [torch.float32])
        self._sequence_dtypes = {
            f: output_dtype or dtypes[features[f]["table"]]
            for f, each in enumerate(self._described)
            if each.sequence
        }
        # One type serves all outputs and queries. Sums in fp32 are still rounded only once.
        self._dtype = self.output_dtype
        if torch.float64 not in dtypes:
            self._dtype = torch.promote_types(self._dtype, torch.float32)
        pools = any(feature["pooling"] != "none" for feature in features)
        is_weighted = pools and any(each.weighted for each in self._described)
        weights = torch.promote_types(self._dtype, torch.float32) if is_weighted else None
        last_offsets = [bool(feature.get("include_last_offset")) for feature in features]
        self._interface = Interface(self._described, last_offsets, pools, weights)
        codes = list(FLOATS.values())
        self._handle = _C.open_limited_model(
            path,
            memory_limit,
            codes.index(self._dtype),
            None if weights is None else codes.index(weights),
        )
        if f"{self.version:016x}" != header["version"]:
            raise RuntimeError(f"{os.fsdecode(path)} was replaced while it was loaded: try again")
        self.eval()

    @property
    def version(self) -> int:
        """That of the last file that it has taken."""
        return _C.limited_model_state(self._handle)[0]

    @property
    def attachments(self) -> Mapping[str, bytes]:
        """A copy of that version's."""
        return _C.limited_attachments(self._handle)

    def features(self) -> tuple[FeatureInfo, ...]:
        """Each one's name, table, pooling, keys, rows and columns."""
        rows = _C.limited_model_state(self._handle)[1]
        return tuple(each._replace(rows=n) for each, n in zip(self._described, rows, strict=True))

    def cache_counts(self) -> CacheCounts:
        """Its hits and misses, the bytes that those read, and how much room deltas have used."""
        return CacheCounts(*_C.limited_model_state(self._handle)[2])

    def update(self, path: str | os.PathLike[str]) -> None:
        """Takes a newer version. After an error nothing has changed.

        Args:
            path: A delta, or a whole model with the same features.
        """
        os.stat(path)  # which raises the usual subclass of OSError
        _C.update_limited_model(self._handle, os.fsencode(path))

    def forward(
        self,
        indices: _Indices,
        offsets: Arrays | None = None,
        per_sample_weights: Arrays | None = None,
        *,
        lengths: Arrays | None = None,
        shared: Shared | None = None,
    ) -> _Output:
        """Pools the features side by side, and reads the rows that are not in memory together.

        Args:
            indices: A dictionary by the features' names, or any layout of a collection.
            offsets: Where the bags start, in the same layout.
            per_sample_weights: A weight for each index. Only weighted features read theirs.
            lengths: The bags' lengths, in place of `offsets`.
            shared: The features whose bags serve several samples, as in a collection.

        Returns:
            [B, the pooled features' widths]. A model with sequences returns that and a dictionary,
            which has a row for each index of each sequence.
        """
        return _outside_graphs(self._run)((indices, offsets, lengths, per_sample_weights, shared))

    def prefetch(
        self,
        indices: _Indices,
        offsets: Arrays | None = None,
        *,
        lengths: Arrays | None = None,
        shared: Shared | None = None,
    ) -> None:
        """Has the disk start on the rows that a later call will lack, and does not wait for it.

        Args:
            indices: As in that call.
            offsets: As in that call.
            lengths: As in that call.
            shared: As in that call.
        """
        request = self._interface.request((indices, offsets, lengths, None, shared))
        _C.run_limited_model(self._handle, request.inputs, None)

    def dot(
        self,
        feature: str,
        input: Tensor | None,
        query: Tensor,
        offsets: Tensor | None = None,
    ) -> Tensor:
        """Scores rows of a feature's table against queries, as that table's own `dot` would.

        Args:
            feature: One of `feature_names`.
            input: [..., K] indices or, with `offsets`, [N]. None scores every row, and reads all.
            query: [..., D], or [B, D] for B bags.
            offsets: Where each query's indices start.
        """
        if feature not in self.feature_names:
            raise ValueError(f"feature = {feature!r}: must be one of {list(self.feature_names)}")
        f = self.feature_names.index(feature)
        score = functools.partial(_outside_graphs(self._score), f)
        has_last = self._interface.last_offsets[f]
        return over_queries(score, self._described[f].width, input, query, offsets, has_last)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "LimitedModel":
        result = fn(torch.empty(0, dtype=self.output_dtype, device="cpu"))
        if result.dtype != self.output_dtype or not result.is_cpu:
            raise RuntimeError(
                "a model with a memory_limit cannot be cast or moved: load it with an output_dtype"
            )
        return self

    def __getstate__(self) -> NoReturn:
        raise TypeError("a model with a memory_limit cannot be copied or pickled: load it again")

    def _run(self, given: Given) -> _Output:
        inputs, samples, shapes = self._interface.request(given)
        sizes = [(samples, sum(each.width for each in self._described if not each.sequence))]
        sizes += [(shape.numel(), self._described[f].width) for f, shape in shapes.items()]
        outputs = tuple(torch.empty(size, dtype=self._dtype, device="cpu") for size in sizes)
        _C.run_limited_model(self._handle, inputs, outputs)
        output = outputs[0].to(self.output_dtype)
        if not shapes:
            return output
        return output, {
            self.feature_names[f]: rows.view(*shape, rows.shape[1]).to(self._sequence_dtypes[f])
            for (f, shape), rows in zip(shapes.items(), outputs[1:], strict=True)
        }

    def _score(
        self, f: int, indices: Tensor | None, bags: Tensor | None, form: int, queries: Tensor
    ) -> Tensor:
        own = floats_as(self._dtype, queries, "query")
        if indices is None:
            shape: tuple[int, ...] = len(queries), self.features()[f].rows
            scores = own.new_empty(shape)
        else:
            shape, scores = indices.shape, own.new_empty(1, indices.numel())
            bags = bounds_of(integers(indices), bags if bags is None else integers(bags), form)
            indices = integers(indices).reshape(-1)
        _C.score_limited_model(self._handle, f, indices, bags, own, scores)
        return scores.view(shape).to(queries.dtype)


def _outside_graphs(call: Callable[..., _Result]) -> Callable[..., _Result]:
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        raise RuntimeError("a model with a memory_limit cannot be captured: its rows are on disk")
    return torch.compiler.disable(call) if torch.compiler.is_compiling() else call


def _description(path: bytes) -> dict[str, Any]:
    """The formats in it choose the output's type, which opening needs."""
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        length = min(int.from_bytes(file.read(8), "little"), _MOST_HEADER_BYTES)
        metadata = json.loads(file.read(length))["__metadata__"]
    description: dict[str, Any] = json.loads(metadata["bagjit.model"])
    return description


def _described(feature: dict[str, Any], table: dict[str, Any]) -> FeatureInfo:
    keys = "rows" if table["keys"] == "row_map" else table["keys"]
    fields = keys, 0, 0, table["width"], feature["weighted"], bool(feature.get("sequence"))
    return FeatureInfo._make((feature["name"], table["name"], feature["pooling"], *fields))
