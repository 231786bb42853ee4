"""Optimizers that fuse a table's backward pass with its update, so no table-sized gradient exists.

They take any fp32, bf16 or fp16 parameter on the CPU. Their state is fp32. Besides its own
arguments each takes these, which a parameter group may override:

    weight_decay   default 0
    decay          "l2" (the default) or "decoupled"; LAMB and LARS have their own form
    clip           clamps each element of a bag's gradient, before any sum
    max_grad_norm  scales the gradients down if their 2-norm, over all groups, is above it
    max_row_norm   caps the 2-norm of each updated row
    rounding       of 16-bit parameters: "stochastic" (the default) or "nearest"; or "split", which
                   keeps the low half of each bf16 weight, and so trains it exactly as in fp32
    seed           of stochastic rounding; default 0
    maximize       steps up the gradient

PyTorch's `foreach` and `fused` are accepted, and the step is the same whatever they say.
"""

from bagjit import _public
from bagjit.optim._combined import Combined, split_parameters
from bagjit.optim._from_torchrec import load_torchrec_state
from bagjit.optim._rules import (
    FTRL,
    LAMB,
    LARS,
    SGD,
    Adagrad,
    Adam,
    AdamW,
    PartialRowwiseAdam,
    PartialRowwiseLAMB,
    RowwiseAdagrad,
    SparseAdam,
)

__all__ = [
    "FTRL",
    "LAMB",
    "LARS",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Combined",
    "PartialRowwiseAdam",
    "PartialRowwiseLAMB",
    "RowwiseAdagrad",
    "SparseAdam",
    "load_torchrec_state",
    "split_parameters",
]
_public.publish(__name__)
