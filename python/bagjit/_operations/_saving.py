"""Keeps a forward's tensors for its backward."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.autograd.function import FunctionCtx

from bagjit._gradients._holders import held
from bagjit._pytorch._torch_private import version_of


def save_for_backward(ctx: FunctionCtx, *tensors: Tensor | None) -> None:
    """Copies those made in `inference_mode`, which autograd refuses: it cannot see them change."""
    kept = [t.clone() if t is not None and t.is_inference() else t for t in tensors]
    ctx.save_for_backward(*kept)  # type: ignore[arg-type]


def note_saved_tables(ctx: Any, tables: Sequence[Tensor | None]) -> None:
    """For tables that are the first of the saved tensors."""
    ctx.held = [
        (at, t, version_of(t)) for at, t in enumerate(tables) if t is not None and id(t) in held
    ]


def saved_with_tables(ctx: Any) -> tuple[Any, ...]:
    """A hook such as checkpointing's gives back a stand-in, which no fused optimizer would know."""
    saved = list(ctx.saved_tensors)
    for at, table, version in ctx.held:
        if version_of(table) == version:
            saved[at] = table
    return tuple(saved)
