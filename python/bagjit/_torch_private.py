"""Every private name of PyTorch that the package uses.

Each goes through `_find`, so that tests/test_torch_private.py can name all that a PyTorch lacks.
This file imports nothing of bagjit's.
"""

import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

from torch.autograd import forward_ad
from torch.nn import Module
from torch.nn.modules import module as _every_module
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
tell_compiler: Callable[[bool], None] = _find("torch:_check")


def constant_when_compiled(function: _Function) -> _Function:
    """What `torch.compiler.assume_constant_result` does."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# Jagged tensors

NestedTensor = _find("torch.nested._internal.nested_tensor:NestedTensor")
_find("torch.nested._internal.nested_tensor:NestedTensor._maybe_min_seqlen")
_find("torch.nested._internal.nested_tensor:NestedTensor._maybe_max_seqlen")


def jagged_dimension(jagged: Any) -> int:
    return jagged._ragged_idx  # type: ignore[no-any-return]


def known_lengths(jagged: Any) -> dict[str, Any]:
    """The shortest and the longest, for a new jagged tensor, where they need not be computed."""
    return {"min_seqlen": jagged._maybe_min_seqlen, "max_seqlen": jagged._maybe_max_seqlen}


# Operators

_find("torch:ops.aten.add.Tensor._op")


def bound_function(operator: Any) -> Callable[..., Any]:
    """What an overload calls: a one-bag call can feel each layer of Python."""
    return operator._op  # type: ignore[no-any-return]


# A module's hooks

for _kind in ("forward", "forward_pre", "backward", "backward_pre"):
    _find(f"torch.nn.modules.module:_global_{_kind}_hooks")
missing += [
    f"torch.nn:Module().{name}"
    for name in (
        "_forward_hooks",
        "_forward_hooks_with_kwargs",
        "_forward_hooks_always_called",
        "_forward_pre_hooks",
        "_forward_pre_hooks_with_kwargs",
        "_backward_hooks",
        "_backward_pre_hooks",
    )
    if not hasattr(Module(), name)
]


def has_hooks(module: Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def has_global_hooks() -> bool:
    return bool(
        _every_module._global_forward_hooks
        or _every_module._global_forward_pre_hooks
        or _every_module._global_backward_hooks
        or _every_module._global_backward_pre_hooks
    )


def forward_pre_hooks(module: Module) -> list[tuple[Any, dict[str, bool]]]:
    """Each hook, and the options that would register it again."""
    return [
        (hook, {"with_kwargs": key in module._forward_pre_hooks_with_kwargs})
        for key, hook in module._forward_pre_hooks.items()
    ]


def forward_hooks(module: Module) -> list[tuple[Any, dict[str, bool]]]:
    """Each hook, and the options that would register it again."""
    with_kwargs, always = module._forward_hooks_with_kwargs, module._forward_hooks_always_called
    return [
        (hook, {"with_kwargs": key in with_kwargs, "always_call": key in always})
        for key, hook in module._forward_hooks.items()
    ]


# Autograd

current_backward_pass: Callable[[], int] = _find("torch._C:_current_graph_task_id")
after_backward_pass = _find("torch.autograd:Variable._execution_engine.queue_callback")

# DistributedDataParallel

_find("torch.nn.parallel:DistributedDataParallel._active_ddp_module")


def running_data_parallel() -> DistributedDataParallel | None:
    """The wrapper whose forward is under way."""
    return DistributedDataParallel._active_ddp_module
