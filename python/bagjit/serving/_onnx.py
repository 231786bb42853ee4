"""A module that stands for a model file in an ONNX graph."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor

from bagjit._pytorch._captured import in_onnx_export
from bagjit._pytorch._onnx_node import Node
from bagjit.nn._collection import Arrays
from bagjit.nn._layouts import flattened
from bagjit.nn._members import feature_of, takes_last_offset
from bagjit.nn._names import in_order
from bagjit.nn._onnx import add_inputs
from bagjit.serving._load import load


class OnnxTables(torch.nn.Module):
    """Exports to ONNX as a node that names a model file, in place of a collection's tables.

    Outside an export it pools the file's tables, as they were when it was made.

    Args:
        path: A whole model. The node holds this path as it is given, for the server to open.
        memory_limit: In bytes. The server then leaves the tables that do not fit on disk.
    """

    def __init__(self, path: str | os.PathLike[str], *, memory_limit: int | None = None) -> None:
        super().__init__()
        if memory_limit is not None and memory_limit <= 0:
            raise ValueError(f"memory_limit = {memory_limit}: must be positive, or None")
        self.path, self.memory_limit = os.fspath(path), memory_limit
        model = load(path, huge_pages=False, output_dtype=torch.float32)
        self._described = model.features()
        if any(feature.sequence for feature in self._described):
            raise ValueError(f"{self.path} has a sequence, which needs an output of its own")
        tables = model._by_feature()
        self._poolings = [feature_of(0, table).pooling for table in tables]
        self._last_offsets = [takes_last_offset(table) for table in tables]
        self._pool = model.forward  # not the module, whose tables an export would then take

    def forward(
        self,
        indices: Tensor | Sequence[Tensor] | dict[str, Tensor],
        offsets: Arrays | None = None,
        per_sample_weights: Arrays | None = None,
        lengths: Arrays | None = None,
    ) -> Tensor:
        """Returns [B, the sum of the features' widths], in float32.

        Args:
            indices: In any layout of `EmbeddingBagCollection`.
            offsets: Where the bags start, in the same layout.
            per_sample_weights: A weight for each index. Only weighted features read theirs.
            lengths: The bags' lengths, in place of `offsets`.
        """
        if not in_onnx_export():
            pooled = self._pool(indices, offsets, per_sample_weights, lengths=lengths)
            assert isinstance(pooled, Tensor)
            return pooled
        names = [feature.name for feature in self._described]
        given = in_order(names, (indices, offsets, lengths, per_sample_weights, None))
        flattened(given, self._poolings, self._last_offsets)  # only for its checks
        weighted = [feature.weighted for feature in self._described]
        if isinstance(weights := given[3], list | tuple) and any(w is not None for w in weights):
            # Once a request has weights, each feature that can take them needs them.
            weights = [
                None if not takes else torch.ones(()) if own is None else own
                for own, takes in zip(weights, weighted, strict=True)
            ]
        widths = [feature.width for feature in self._described]
        listed = "\n".join(names)
        limit = self.memory_limit or 0
        node = Node("ModelLookup", path=self.path, names=listed, width=widths, memory_limit=limit)
        batch = add_inputs(node, (*given[:3], weights, None), self._last_offsets, weighted)
        return node.output((batch, sum(widths)), torch.float32)

    def extra_repr(self) -> str:
        return repr(self.path) + f", memory_limit={self.memory_limit}" * bool(self.memory_limit)
