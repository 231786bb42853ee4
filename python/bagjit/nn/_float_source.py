"""The rows that a float table serves, for quantizing or saving them."""

from typing import cast

import torch
from torch import Tensor
from torch.nn import Module

from bagjit._ids._strays import require_no_strays
from bagjit._operations._checks import renorm
from bagjit._plan import Form
from bagjit._pytorch._packed_rows import table_of
from bagjit._pytorch._torch_private import forward_pre_hooks
from bagjit.nn._plain import WEIGHT_HOOKS, has_own_forward


def require_quantizable(module: Module, cls: type[Module]) -> None:
    name, kind = type(module).__name__, cls.__name__
    if isinstance(module, torch.nn.Embedding) and kind != "Embedding":
        raise TypeError(f"module is an {name}, which has no bags: use QuantizedEmbedding")
    # Wrappers have these attributes too.
    if not hasattr(module, "max_norm") or hasattr(module, "mode") != (kind == "EmbeddingBag"):
        raise TypeError(f"module is a {name}: must be an {kind} of floats")
    if isinstance(module, cls) and has_own_forward(module):
        settings = ", mode=module.mode" * (kind == "EmbeddingBag")
        raise ValueError(
            f"module, a {name}, has its own forward, which a quantized table would not run: "
            f"quantize torch.nn.{kind}.from_pretrained(module.weight{settings}), and call that "
            "from your forward"
        )


def evaluated_weight(module: Module) -> Tensor:
    """As a call in eval mode would compute it. In training mode, a spectral norm would advance."""
    twin = _in_eval_mode(module)
    for hook, _ in forward_pre_hooks(twin):
        if isinstance(hook, WEIGHT_HOOKS):
            hook(twin, ())
    return table_of(twin).detach()


def served_weight(module: Module, packs: bool) -> Tensor:
    """What a call in eval mode would read. It is a copy only where the stored weight is not."""
    require_no_strays(module)
    weight = evaluated_weight(module)
    if weight.is_meta:
        raise ValueError("the table is on the meta device, and has no values")
    weight = weight.cpu()
    if (max_norm := getattr(module, "max_norm", None)) is not None:
        weight = weight.clone()
        every_row = torch.arange(len(weight), device="cpu")
        renorm(weight, every_row, None, Form.FIXED, max_norm, cast(float, module.norm_type))
    return weight.float() if packs and weight.dtype == torch.float64 else weight


def _in_eval_mode(module: Module) -> Module:
    """A twin over the same tensors, since another thread may be training the module."""
    twin = object.__new__(type(module))
    children = {name: c if c is None else _in_eval_mode(c) for name, c in module._modules.items()}
    vars(twin).update(vars(module), training=False, _modules=children)
    return twin
