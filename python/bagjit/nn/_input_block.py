"""A language model's embeddings and their norm, as one kernel."""

import functools

import torch
from torch import Tensor

from bagjit._operations import _norm
from bagjit._operations._checks import after_checks, check_lookups, renorm
from bagjit._operations._input_block import NO_NORM, input_block
from bagjit._operations._tickets import with_tickets
from bagjit._plan import MAX_LOOKUPS, NO_POOLING, Feature, Form, Lookups
from bagjit._pytorch._arguments import BadIndexError, padding_of
from bagjit._pytorch._handback import can_run
from bagjit.nn._plain import are_plain
from bagjit.nn._quantized import QuantizedTable


class InputBlock(torch.nn.Module):
    """`norm(tokens(input_ids) + positions(position_ids) + segments(segment_ids))`, rounded once.

    It holds the modules that it is given, ours or PyTorch's, so tied weights stay tied. Where the
    fused kernel cannot stand for one of them, it calls them one by one.

    Args:
        tokens: The Embedding of the tokens.
        positions: That of their positions, of the same width.
        segments: That of their segments, if the model has them.
        norm: A LayerNorm or an RMSNorm of the sum.
    """

    def __init__(
        self,
        tokens: torch.nn.Embedding,
        positions: torch.nn.Embedding,
        segments: torch.nn.Embedding | None = None,
        norm: torch.nn.LayerNorm | torch.nn.RMSNorm | None = None,
    ) -> None:
        super().__init__()
        self.tokens = tokens
        self.positions = positions
        self.segments = segments
        self.norm = norm
        width = tokens.embedding_dim
        for name, table in (("positions", positions), ("segments", segments)):
            if table is not None and table.embedding_dim != width:
                raise ValueError(
                    f"{name} has a width of {table.embedding_dim}: must have the tokens', {width}"
                )
        if norm is not None and tuple(norm.normalized_shape) != (width,):
            raise ValueError(
                f"norm has a normalized_shape of {list(norm.normalized_shape)}: must have [{width}]"
            )

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        segment_ids: Tensor | None = None,
    ) -> Tensor:
        """Returns a row for each token. The three arguments broadcast against each other.

        Args:
            input_ids: The tokens.
            position_ids: The default is 0, 1, ... along the last dimension.
            segment_ids: The default is 0.
        """
        ids = _ids_of(input_ids, position_ids, segment_ids, self.segments is not None)
        if torch.jit.is_scripting():
            total = self.tokens(input_ids) + self.positions(ids[0])
            if self.segments is not None:
                total = total + self.segments(ids[1])
            if self.norm is not None:
                total = self.norm(total)
            return total  # type: ignore[no-any-return]
        return self._run(input_ids, ids)

    def _run(self, input_ids: Tensor, ids: list[Tensor]) -> Tensor:
        terms = [(self.tokens, input_ids), (self.positions, ids[0])]
        if self.segments is not None:
            terms.append((self.segments, ids[1]))
        if self._can_fuse(terms):
            return self._fused(terms)
        output: Tensor = functools.reduce(torch.add, [table(own) for table, own in terms])
        return output if self.norm is None else self.norm(output)

    def _norm_parameters(self) -> tuple[Tensor | None, Tensor | None]:
        norm = self.norm
        if norm is None:
            return None, None
        return norm.weight, None if isinstance(norm, torch.nn.RMSNorm) else norm.bias

    def _can_fuse(self, terms: list[tuple[torch.nn.Embedding, Tensor]]) -> bool:
        modules = [module for module, _ in terms]
        if any(isinstance(module, QuantizedTable) for module in modules):
            return False
        if not are_plain(modules if self.norm is None else [*modules, self.norm]):
            return False
        tables: list[Tensor] = [module.weight for module in modules]
        shape = [self.tokens.embedding_dim]
        if not can_run(*(ids for _, ids in terms)) or not _norm.can_normalize(
            tables[0], shape, *tables[1:], *self._norm_parameters()
        ):
            return False
        # Backward would have to keep a copy of a whole table that was made in `inference_mode`.
        is_recorded = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        return not (is_recorded and any(table.is_inference() for table in tables))

    def _fused(self, terms: list[tuple[torch.nn.Embedding, Tensor]]) -> Tensor:
        modules = [module for module, _ in terms]
        weights: list[Tensor] = [module.weight for module in modules]
        indices = torch.broadcast_tensors(*(ids for _, ids in terms))
        if not torch.compiler.is_compiling() and (count := indices[0].numel()) > MAX_LOOKUPS:
            raise RuntimeError(f"{count} indices: a call takes at most {MAX_LOOKUPS}")
        if any(module.max_norm is not None for module in modules):
            _renorm(terms, weights)

        kind, eps = NO_NORM, 0.0
        if self.norm is not None:
            kind = _norm.RMS if isinstance(self.norm, torch.nn.RMSNorm) else _norm.LAYER
            eps = _norm.DEFAULT_RMS_EPS if self.norm.eps is None else self.norm.eps
        features = tuple(
            Feature(at, NO_POOLING, gradient=int(m.sparse)) for at, m in enumerate(modules)
        )
        if torch.compiler.is_compiling():
            weights, features = with_tickets(weights, features)
        tables, anchor = (
            weights[: len(modules)],
            weights[-1] if len(weights) > len(modules) else None,
        )
        try:
            output: Tensor = input_block(
                tables,
                [ids.contiguous() for ids in indices],
                kind,
                *self._norm_parameters(),
                eps,
                [
                    padding_of(m.padding_idx, t.shape[0])
                    for m, t in zip(modules, tables, strict=True)
                ],
                [feature.gradient for feature in features],
                [module.scale_grad_by_freq for module in modules],
                anchor,
            )
        except IndexError as error:
            raise BadIndexError(*error.args) from None
        return output


@torch.fx.wrap  # one node of an fx graph, so that its branches see each call's arguments
def _ids_of(
    input_ids: Tensor, position_ids: Tensor | None, segment_ids: Tensor | None, has_segments: bool
) -> list[Tensor]:
    """Those of the positions, and of the segments if there are any."""
    if position_ids is None:
        position_ids = torch.arange(input_ids.shape[-1], device=input_ids.device)
    if segment_ids is None:
        return [position_ids, input_ids.new_zeros(1)] if has_segments else [position_ids]
    if not has_segments:
        raise ValueError("segment_ids was given, but the block has no segments")
    return [position_ids, segment_ids]


def _renorm(terms: list[tuple[torch.nn.Embedding, Tensor]], tables: list[Tensor]) -> None:
    """Checks every term first, so that bad input changes no table."""
    features = (Feature(0, NO_POOLING),)
    checks = [
        check_lookups([table.shape[0]], Lookups(ids, None, None, Form.FIXED, features))
        for (_, ids), table in zip(terms, tables, strict=True)
    ]
    for (module, ids), table in zip(terms, tables, strict=True):
        if module.max_norm is not None:
            renorm(
                table,
                after_checks(ids, checks),
                None,
                Form.FIXED,
                module.max_norm,
                module.norm_type,
            )
