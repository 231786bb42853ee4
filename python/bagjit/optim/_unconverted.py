"""Tells of a large table that a fused optimizer holds, and that PyTorch still looks up."""

import warnings
from collections.abc import Iterable

from torch import Tensor, nn

from bagjit._gradients import _holders
from bagjit._pytorch._instances import instances_of

_FEWEST_VALUES = 1 << 20


def large_matrices(parameters: Iterable[Tensor]) -> list[Tensor]:
    sized = (p for p in parameters if not nn.parameter.is_lazy(p))
    return [p for p in sized if p.ndim == 2 and p.numel() >= _FEWEST_VALUES and p.requires_grad]


def warn_of_unconverted(matrices: Iterable[Tensor]) -> bool:
    """They have had a gradient. Returns whether it warned."""
    suspects = {
        id(p) for p in matrices if not (_holders.is_looked_up(p) or _holders.is_averaged(p))
    }
    if not suspects:
        return False
    # A parameter does not know its module.
    modules: list[nn.Module] = [*instances_of(nn.Embedding), *instances_of(nn.EmbeddingBag)]
    for module in modules:
        is_ours = any(cls.__module__.startswith("bagjit.") for cls in type(module).__mro__)
        if not is_ours and id(getattr(module, "weight", None)) in suspects:
            warnings.warn(
                f"bagjit.optim holds the weight of {module}, which is not converted: its lookups "
                "and their gradient are still PyTorch's, and a dense gradient updates every row. "
                "Call bagjit.convert(model).",
                stacklevel=1,
            )
            return True
    return False
