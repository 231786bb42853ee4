"""Every private name of PyTorch that the package uses.

Each goes through `_find`, so that tests/test_torch_private.py can name all that a PyTorch lacks.
This file imports nothing of bagjit's.
"""

import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

from torch.autograd import forward_ad
from torch.nn.parallel import DistributedDataParallel

_Function = TypeVar("_Function", bound=Callable[..., Any])

missing: list[str] = []


def _find(name: str) -> Any:
    """Takes "module:attribute". Call it also for an attribute that a function below reads later."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        missing.append(name)
        return None


# Transforms and tracers

FakeTensor = _find("torch._subclasses.fake_tensor:FakeTensor")
is_tracing: Callable[[], bool] = _find("torch._C:_is_tracing")
is_batched = _find("torch._C:_functorch.is_legacy_batchedtensor")
_is_functorch_active = _find("torch._C:_are_functorch_transforms_active")
_find("torch.autograd.forward_ad:_current_level")


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return _is_functorch_active() or forward_ad._current_level >= 0


# The compiler, without the slow import that its public decorators make

never_compiled = _find("torch:_disable_dynamo")


def constant_when_compiled(function: _Function) -> _Function:
    """What `torch.compiler.assume_constant_result` does."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# Autograd

current_backward_pass: Callable[[], int] = _find("torch._C:_current_graph_task_id")
after_backward_pass = _find("torch.autograd:Variable._execution_engine.queue_callback")

# DistributedDataParallel

_find("torch.nn.parallel:DistributedDataParallel._active_ddp_module")


def running_data_parallel() -> DistributedDataParallel | None:
    """The wrapper whose forward is under way."""
    return DistributedDataParallel._active_ddp_module
