"""Sees through rows and columns of one matrix of indices, so that a call takes just the matrix."""

import operator
from collections import defaultdict
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from bagjit._compile.graphs import add_call, aten, value
from bagjit._plan import ABSENT

_INDEX_TYPES = torch.int64, torch.int32, torch.int16
_CASTS = aten.to.dtype, aten._to_copy.default, torch.ops.prims.convert_element_type.default
_SQUEEZES = aten.squeeze.dim, aten.squeeze.dims
# A whole matrix is cast for at least this share of it.
_LEAST_SHARE_CAST = 0.25


class Piece(NamedTuple):
    """The fields of `Array`, with a node as the tensor."""

    tensor: Node
    dim: int = ABSENT
    start: int = 0
    length: int = ABSENT


def pieces_of(nodes: Iterable[Node], movable: Container[Node]) -> dict[Node, Piece]:
    """What a call takes for each node. Casts that are `movable` may become one, which is added."""
    pieces = {}
    casts: dict[tuple[Node, int, torch.dtype], dict[Node, Piece]] = defaultdict(dict)
    for node in nodes:
        dtype = value(node).dtype
        pieces[node] = (dtype in _INDEX_TYPES and _piece_of(node)) or Piece(node)
        is_cast = node.target in _CASTS and node in movable and dtype in _INDEX_TYPES
        if is_cast and (piece := _piece_of(node.args[0])) and value(piece.tensor).is_cpu:
            casts[piece.tensor, piece.dim, dtype][node] = piece
    for (matrix, dim, _), own in casts.items():
        size = sum(max(piece.length, 1) for piece in own.values())
        if len(own) > 1 and size >= _LEAST_SHARE_CAST * value(matrix).shape[dim]:
            first = next(iter(own))
            cast = add_call(first, first.target, matrix, *first.args[1:], **first.kwargs)
            pieces.update({node: piece._replace(tensor=cast) for node, piece in own.items()})
    return pieces


def _piece_of(node: Any) -> Piece | None:
    if node.op != "call_function" or not node.args or not isinstance(node.args[0], Node):
        return None
    source: Any = node.args[0]
    if node.target in (*_SQUEEZES, aten.unsqueeze.default):
        return _with_other_dims(_piece_of(source), value(node).ndim, node.args[1])
    if node.target is operator.getitem and source.target is aten.unbind.int:
        return _checked(source.args[0], (*source.args, 0)[1], node.args[1], ABSENT)
    if node.target is operator.getitem and source.target in (
        aten.split.Tensor,
        aten.split_with_sizes.default,
    ):
        dim = (*source.args, 0)[2]
        sizes = [part.shape[dim] for part in value(source)]
        return _checked(source.args[0], dim, sum(sizes[: node.args[1]]), sizes[node.args[1]])
    if node.target is aten.select.int:
        return _checked(source, node.args[1], node.args[2], ABSENT)
    if node.target is aten.slice.Tensor and not node.kwargs:
        given: dict[int, Any] = dict(enumerate(node.args))
        dim, start, step = given.get(1, 0), given.get(2), given.get(4, 1)
        if step == 1:
            return _checked(source, dim, start or 0, value(node).shape[dim])
    return None


def _checked(matrix: Node, dim: int, start: Any, length: Any) -> Piece | None:
    shape = value(matrix).shape
    if len(shape) != 2 or not all(isinstance(n, int) for n in (start, length, shape[dim])):
        return None
    if not -shape[dim] <= start < shape[dim]:
        return None
    while matrix.target is aten.slice.Tensor and _is_everything(matrix):
        matrix = matrix.args[0]  # type: ignore[assignment]
    return Piece(matrix, dim % 2, start % shape[dim], length)


def _is_everything(sliced: Node) -> bool:
    """As `[:]` is traced."""
    return sliced.args[2:] == (0, torch.iinfo(torch.int64).max) and not sliced.kwargs


def _with_other_dims(piece: Piece | None, dims: int, changed: Any) -> Piece | None:
    """One row or column, after its own dimension was dropped or put back."""
    if piece is None or piece.length not in (1, ABSENT):
        return None
    if changed not in (piece.dim, piece.dim - 2, [piece.dim], [piece.dim - 2]):
        return None
    if (piece.length, dims) == (1, 1):
        return piece._replace(length=ABSENT)
    return piece._replace(length=1) if (piece.length, dims) == (ABSENT, 2) else None
