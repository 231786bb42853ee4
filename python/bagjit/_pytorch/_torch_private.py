"""Every private name of PyTorch that the package uses.

Each goes through `_find`, so that tests/test_torch_private.py can name all that a PyTorch lacks.
This file imports nothing of bagjit's.
"""

import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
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
has_dispatch_mode: Callable[[], bool] = _find("torch._C:_len_torch_dispatch_stack")
has_function_mode: Callable[[], bool] = _find("torch._C:_is_torch_function_mode_enabled")
is_profiling: Callable[[], bool] = _find("torch._C:_autograd._profiler_enabled")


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


# Inductor, which is slow to import: these names are found when a graph is first captured

INDUCTOR_NAMES = (
    "torch._inductor.custom_graph_pass:CustomGraphModulePass",
    "torch._inductor.codegen.common:custom_backend_passes",
    "torch._inductor.codegen.common:init_backend_registration",
)


def inductor_device_passes() -> tuple[Any, dict[str, Any]]:
    """The base of a pass, and the pass that runs on each device's graphs after all the others."""
    base, passes, register_devices = map(_find, INDUCTOR_NAMES)
    register_devices()  # which would otherwise empty the CPU's place later
    return base, passes


# Graphs

_find("torch:ops.aten.add.Tensor._schema.is_mutable")


def may_write(target: Any) -> bool:
    """Whether the target of a graph's call may change a tensor or a mode."""
    if hasattr(target, "_schema"):
        return bool(target._schema.is_mutable)
    is_arithmetic = getattr(target, "__module__", None) in ("_operator", "math")
    return not (is_arithmetic or target.__name__.startswith(("auto_functionalized", "sym_")))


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
_find("torch:ops.aten._sparse_coo_tensor_with_dims_and_tensors")  # for csrc/eager/gradient.cpp


def bound_function(operator: Any) -> Callable[..., Any]:
    """What an overload calls: a one-bag call can feel each layer of Python."""
    return operator._op  # type: ignore[no-any-return]


def rebind(operator: Any, function: Callable[..., Any]) -> None:
    """Changes what an overload calls. Its hash may change, so nothing must hold it as a key yet."""
    operator._op = function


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
        "_parameters",  # csrc/eager/members.cpp reads these two
        "_buffers",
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
running_node = _find("torch._C:_current_autograd_node")
# False under `autograd.grad` and `backward(inputs=...)`.
reaches_every_leaf: Callable[[], bool] = _find(
    "torch.autograd:Variable._execution_engine.is_checkpoint_valid"
)
_find("torch.autograd:Function._backward_cls")
_find("torch:Tensor._backward_hooks")
_find("torch:Tensor._post_accumulate_grad_hooks")
_find("torch:Tensor._version")


def call_backward_directly(function: Any) -> None:
    """Spares each backward of an `autograd.Function` two calls of Python that only find it."""
    function._backward_cls.apply = function.backward


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def has_node_hooks(register: Callable[..., Any]) -> bool:
    """Whether a node has hooks of the kind that `register` adds. Only a handle shows them."""
    with register(lambda *_: None) as handle:
        return len(handle.hooks_dict_ref()) > 1


def version_of(tensor: Tensor) -> int:
    return tensor._version


# Tensors with no memory, and the operators that they answer

_make_wrapper = _find("torch:Tensor._make_wrapper_subclass")
_storage_address = _find("torch._C:_storage_address")
_forbid_writing = _find("torch._C:_set_throw_on_mutable_data_ptr")
# Older builds for the CPU lack it.
_forbid_access = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)
_find("torch:ops.aten.add.Tensor._schema")
_find("torch:Tensor._indices")
_find("torch:Tensor._values")
to_copy = _find("torch:ops.aten._to_copy.default")
is_any_true = _find("torch:ops.aten._is_any_true.default")
foreach_zero = _find("torch:ops.aten._foreach_zero_.default")
foreach_norm = _find("torch:ops.aten._foreach_norm.Scalar")
foreach_mul = _find("torch:ops.aten._foreach_mul_")
unscale = _find("torch:ops.aten._amp_foreach_non_finite_check_and_unscale_.default")
_CPU = torch.device("cpu")
_NO_MEMORY = "a recorded gradient has no memory of its own: use its to_dense()"


def tensor_without_memory(
    cls: type, shape: Sequence[int], strides: Sequence[int] | None, dtype: torch.dtype
) -> Any:
    """Native code that asks for its data gets an exception, where it would get a null pointer."""
    tensor = _make_wrapper(cls, shape, strides, dtype=dtype, device=_CPU)
    if _forbid_access is None:
        _forbid_writing(tensor)
    else:
        _forbid_access(_storage_address(tensor), _NO_MEMORY)
    return tensor


def arguments_of(operator: Any) -> Any:
    return operator._schema.arguments


def sparse_entries(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Its indices and values, coalesced or not."""
    return tensor._indices(), tensor._values()


# DistributedDataParallel

_find("torch.nn.parallel:DistributedDataParallel._active_ddp_module")


def running_data_parallel() -> DistributedDataParallel | None:
    """The wrapper whose forward is under way."""
    return DistributedDataParallel._active_ddp_module


# Optimizers that are applied in backward


def optimizers_in_backward(parameter: Any) -> list[tuple[Any, dict[str, Any]]]:
    """The class and the arguments of each."""
    classes = getattr(parameter, "_optimizer_classes", ())
    return list(zip(classes, getattr(parameter, "_optimizer_kwargs", ()), strict=True))


def running_in_backward(parameter: Any) -> list[Any]:
    return list(getattr(parameter, "_in_backward_optimizers", ()))


def apply_optimizers_in_backward(optimizers: list[tuple[Any, Any]], parameter: Any) -> None:
    for cls, arguments in optimizers:  # found this late, because its module is slow to import
        _find("torch.distributed.optim:_apply_optimizer_in_backward")(cls, [parameter], arguments)
