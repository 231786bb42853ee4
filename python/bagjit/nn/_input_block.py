"""A language model's embeddings and their norm, as one kernel."""

import functools
from typing import Any

import torch
from torch import Tensor

from bagjit import _norm
from bagjit._arguments import padding_of
from bagjit._forward import renorm
from bagjit._handback import can_run
from bagjit._input_block import NO_NORM, input_block
from bagjit._lookups import Form
from bagjit._routing import plan_routes
from bagjit.nn import _drop_in

_FORWARDS = frozenset(
    getattr(library, name).forward
    for library in (torch.nn, _drop_in)
    for name in ("Embedding", "LayerNorm", "RMSNorm")
)


class InputBlock(torch.nn.Module):
    """`norm(tokens(input_ids) + positions(position_ids) + segments(segment_ids))`, rounded once.

    It holds the modules that it is given, ours or PyTorch's, so tied weights stay tied. Where the
    fused kernel cannot stand for one of them, it calls them one by one.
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
        """Positions default to 0, 1, ... along the last dimension, and segments to 0.

        The three broadcast against each other.
        """
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[-1], device=input_ids.device)
        terms = [(self.tokens, input_ids), (self.positions, position_ids)]
        if self.segments is not None:
            terms += [
                (self.segments, input_ids.new_zeros(1) if segment_ids is None else segment_ids)
            ]
        elif segment_ids is not None:
            raise ValueError("segment_ids was given, but the block has no segments")

        if self._can_fuse(terms):
            return self._fused(terms)
        output: Tensor = functools.reduce(torch.add, [module(ids) for module, ids in terms])
        return output if self.norm is None else self.norm(output)

    def _norm_parameters(self) -> tuple[Tensor | None, Tensor | None]:
        return getattr(self.norm, "weight", None), getattr(self.norm, "bias", None)

    def _can_fuse(self, terms: list[tuple[torch.nn.Embedding, Tensor]]) -> bool:
        modules: list[Any] = [module for module, _ in terms]
        tables = [module.weight for module in modules]
        shape = [self.tokens.embedding_dim]
        return (
            all(_is_plain(module) for module in (*modules, self.norm) if module is not None)
            and _norm.can_normalize(tables[0], shape, *tables[1:], *self._norm_parameters())
            and can_run(*(ids for _, ids in terms))
        )

    def _fused(self, terms: list[tuple[torch.nn.Embedding, Tensor]]) -> Tensor:
        modules = [module for module, _ in terms]
        indices = torch.broadcast_tensors(*(ids for _, ids in terms))
        for module, ids in terms:
            if module.max_norm is not None:
                renorm(module.weight, ids, None, Form.FIXED, module.max_norm, module.norm_type)

        kind, eps = NO_NORM, 0.0
        if self.norm is not None:
            kind = _norm.RMS if isinstance(self.norm, torch.nn.RMSNorm) else _norm.LAYER
            eps = _norm.DEFAULT_RMS_EPS if self.norm.eps is None else self.norm.eps
        tables, routes, anchor = plan_routes(
            [module.weight for module in modules], [module.sparse for module in modules]
        )
        output: Tensor = input_block(
            tables,
            [ids.contiguous() for ids in indices],
            kind,
            *self._norm_parameters(),
            eps,
            functools.reduce(torch.promote_types, [table.dtype for table in tables]),
            [padding_of(module.padding_idx, module.weight.shape[0]) for module in modules],
            routes,
            [module.scale_grad_by_freq for module in modules],
            anchor,
        )
        return output


def _is_plain(module: torch.nn.Module) -> bool:
    """Whether calling the module would run PyTorch's arithmetic and nothing else."""
    return type(module).forward in _FORWARDS and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )
