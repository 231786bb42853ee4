"""Fast, exact EmbeddingBag, fused optimizers and norms for PyTorch on x86 CPUs."""

import importlib as _importlib
import typing as _typing

from bagjit import functional, nn, optim, serving
from bagjit._compile import fuse_lookups
from bagjit._convert import convert, revert
from bagjit._extension import _ops
from bagjit._load_quantized import load_quantized
from bagjit._quantize import quantize

__all__ = [
    "convert",
    "functional",
    "fuse_lookups",
    "load_quantized",
    "nn",
    "optim",
    "quantize",
    "revert",
    "serving",
]
__version__: str = _ops.ops.version()

if _typing.TYPE_CHECKING:
    from bagjit import distributed as distributed
else:

    def __getattr__(name: str) -> object:
        # Loaded on first use, because torch.distributed.checkpoint is slow to import.
        if name == "distributed":
            return _importlib.import_module("bagjit.distributed")
        raise AttributeError(f"module 'bagjit' has no attribute {name!r}")
