"""Keeps a forward's tensors for its backward."""

from torch import Tensor
from torch.autograd.function import FunctionCtx


def save_for_backward(ctx: FunctionCtx, *tensors: Tensor | None) -> None:
    """Copies those made in `inference_mode`, which autograd refuses: it cannot see them change."""
    kept = [t.clone() if t is not None and t.is_inference() else t for t in tensors]
    ctx.save_for_backward(*kept)  # type: ignore[arg-type]
