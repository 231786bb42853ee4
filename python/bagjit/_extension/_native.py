"""The eager calls that run whole in C++, and when they may be used."""

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from bagjit._C import connect as _connect
from bagjit._C import is_watched as _is_watched
from bagjit._extension._ops import library, ops
from bagjit._pytorch._torch_private import (
    bound_function,
    has_dispatch_mode,
    has_function_mode,
    is_profiling,
    is_tracing,
    is_transformed,
)


def _has_watcher() -> bool:
    return (
        has_dispatch_mode()
        or has_function_mode()
        or is_tracing()
        or is_transformed()
        or is_profiling()
    )


# csrc/eager/watchers.cpp finds that answer by itself where it can, but for forward mode's level.
WATCHERS = vars(forward_ad), _has_watcher


def is_watched() -> bool:
    """Whether something must see each operator. These calls pass no dispatcher, so it would not."""
    return is_dynamo_compiling() or _is_watched(WATCHERS)


def connect(direct: bool = True) -> None:
    """Without `direct`, tensors cross as they do in an older PyTorch: through two operators."""
    floats = torch.float32, torch.bfloat16, torch.float16, torch.float64
    put, take = bound_function(ops.put.default), bound_function(ops.take.default)
    _connect(torch.Tensor, torch.nn.Parameter, *floats, put, take, direct)


for _key in ("Negative", "ZeroTensor"):  # or `put` would get a copy, which nothing keeps alive
    library.impl("put", torch.library.fallthrough_kernel, _key)
connect()
