"""The rows that a float table serves, for quantizing or saving them."""

from typing import Any

import torch
from torch import Tensor

from bagjit._operations._forward import renorm
from bagjit._operations._lookups import Form
from bagjit._pytorch._torch_private import forward_pre_hooks
from bagjit.nn._plain import WEIGHT_HOOKS


def served_weight(module: Any, packs: bool) -> Tensor:
    """What the module's next call would read. It is a copy only where the stored weight is not."""
    for hook, _ in forward_pre_hooks(module):
        if isinstance(hook, WEIGHT_HOOKS):
            hook(module, ())
    weight: Tensor = module.weight.detach()
    if weight.is_meta:
        raise ValueError("the table is on the meta device, and has no values")
    weight = weight.cpu()
    if getattr(module, "max_norm", None) is not None:
        weight = weight.clone()
        every_row = torch.arange(len(weight), device="cpu")
        renorm(weight, every_row, None, Form.FIXED, module.max_norm, module.norm_type)
    return weight.float() if packs and weight.dtype == torch.float64 else weight
