"""Every private name of PyTorch that the package uses, and what happens in a PyTorch that lacks it.

A name that only saves time, or that has a public form, falls back. Any other becomes a function
that raises an error with the name, so only the features that call it are refused. This file imports
nothing of bagjit's.
"""

import ctypes
import functools
import pkgutil
import sys
from collections.abc import Callable, Sequence
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Module
from torch.nn.modules import module as _every_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

_Function = TypeVar("_Function", bound=Callable[..., Any])
_ABSENT = object()

missing: list[str] = []


def _resolve(name: str) -> object:
    """Takes "module:attribute", or "module:Class().attribute" for one that each instance has."""
    owner, of_instance, attribute = name.partition("().")
    try:
        found = pkgutil.resolve_name(owner)
        return getattr(found(), attribute) if of_instance else found
    except (ImportError, AttributeError):
        missing.append(name)
        return _ABSENT


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: object, **options: object) -> NoReturn:
        raise RuntimeError(
            f"this feature of bagjit needs {name.replace(':', '.')}, which PyTorch "
            f"{torch.__version__} lacks: install versions of the two that go together"
        )

    return refuse


def _find(name: str, otherwise: object = None) -> Any:
    found = _resolve(name)
    return (otherwise or _refusal(name)) if found is _ABSENT else found


def _needs(*names: str, otherwise: object = None) -> Callable[[_Function], _Function]:
    """For a function that reads these names when it is called."""
    lacking = [name for name in names if _resolve(name) is _ABSENT]
    replacement: Any = (otherwise or _refusal(lacking[0])) if lacking else None
    return lambda function: replacement or function


def _yes(*arguments: object) -> bool:
    return True


def _no(*arguments: object) -> bool:
    return False


def _nothing(*arguments: object) -> None:
    pass


class _NoTensor:
    """In place of a tensor subclass, whose instances then go back to PyTorch."""


# Transforms and tracers

FakeTensor = _find("torch._subclasses.fake_tensor:FakeTensor", _NoTensor)
is_tracing: Callable[[], bool] = _find("torch._C:_is_tracing", torch.jit.is_tracing)
# Such a tensor has no storage, so the operators refuse one that this does not reveal.
is_batched = _find("torch._C:_functorch.is_legacy_batchedtensor", _no)
_is_functorch_active = _find("torch._C:_are_functorch_transforms_active")
has_dispatch_mode: Callable[[], bool] = _find("torch._C:_len_torch_dispatch_stack", _yes)
# Such a mode is on another stack, and always comes with a function mode.
has_pre_dispatch_mode = _find("torch._ops:_len_torch_dispatch_stack_pre_dispatch", _yes)
has_function_mode: Callable[[], bool] = _find("torch._C:_is_torch_function_mode_enabled", _yes)
is_profiling: Callable[[], bool] = _find("torch._C:_autograd._profiler_enabled", _yes)


@_needs("torch.autograd.forward_ad:_current_level")
def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return _is_functorch_active() or forward_ad._current_level >= 0


# The compiler, without the slow import that its public decorators make

never_compiled = _find("torch:_disable_dynamo", torch.compiler.disable)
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
    """The base of a pass, and the pass that runs on each device's graphs after all the others.

    Without these names no pass is run, and each lookup stays a call of its own.
    """
    found: list[Any] = list(map(_resolve, INDUCTOR_NAMES))
    if any(each is _ABSENT for each in found):
        return object, {}
    base, passes, register_devices = found
    register_devices()  # which would otherwise empty the CPU's place later
    return base, passes


# Graphs


@_needs("torch:ops.aten.add.Tensor._schema.is_mutable", otherwise=_yes)
def may_write(target: Any) -> bool:
    """Whether the target of a graph's call may change a tensor or a mode."""
    if hasattr(target, "_schema"):
        return bool(target._schema.is_mutable)
    is_arithmetic = getattr(target, "__module__", None) in ("_operator", "math")
    return not (is_arithmetic or target.__name__.startswith(("auto_functionalized", "sym_")))


# Jagged tensors

_JAGGED = "torch.nested._internal.nested_tensor:NestedTensor"
NestedTensor = _find(_JAGGED, _NoTensor)


def jagged_dimension(jagged: Any) -> int:
    return jagged._ragged_idx  # type: ignore[no-any-return]


@_needs(f"{_JAGGED}._maybe_min_seqlen", f"{_JAGGED}._maybe_max_seqlen", otherwise=lambda _: {})
def known_lengths(jagged: Any) -> dict[str, Any]:
    """The shortest and the longest, for a new jagged tensor, where they need not be computed."""
    return {"min_seqlen": jagged._maybe_min_seqlen, "max_seqlen": jagged._maybe_max_seqlen}


# Operators

_resolve("torch:ops.aten._sparse_coo_tensor_with_dims_and_tensors")  # csrc/backward.cpp calls it


@_needs("torch:ops.aten.add.Tensor._op", otherwise=lambda operator: operator)
def bound_function(operator: Any) -> Callable[..., Any]:
    """What an overload calls: a one-bag call can feel each layer of Python."""
    return operator._op  # type: ignore[no-any-return]


@_needs("torch:ops.aten.add.Tensor._op", otherwise=_nothing)
def rebind(operator: Any, function: Callable[..., Any]) -> None:
    """Changes what an overload calls. Its hash may change, so nothing must hold it as a key yet."""
    operator._op = function


# A module's hooks

_HOOKS = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
_resolve("torch.nn:Module()._parameters")  # csrc/eager/members.cpp gives up without these two
_resolve("torch.nn:Module()._buffers")


@_needs(*(f"torch.nn:Module()._{kind}" for kind in _HOOKS), otherwise=_yes)
def has_hooks(module: Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


@_needs(*(f"torch.nn.modules.module:_global_{kind}" for kind in _HOOKS), otherwise=_yes)
def has_global_hooks() -> bool:
    return bool(
        _every_module._global_forward_hooks
        or _every_module._global_forward_pre_hooks
        or _every_module._global_backward_hooks
        or _every_module._global_backward_pre_hooks
    )


@_needs(*(f"torch.nn:Module()._forward_pre_hooks{kind}" for kind in ("", "_with_kwargs")))
def forward_pre_hooks(module: Module) -> list[tuple[Any, dict[str, bool]]]:
    """Each hook, and the options that would register it again."""
    return [
        (hook, {"with_kwargs": key in module._forward_pre_hooks_with_kwargs})
        for key, hook in module._forward_pre_hooks.items()
    ]


@_needs(*(f"torch.nn:Module()._forward_hooks{k}" for k in ("", "_with_kwargs", "_always_called")))
def forward_hooks(module: Module) -> list[tuple[Any, dict[str, bool]]]:
    """Each hook, and the options that would register it again."""
    with_kwargs, always = module._forward_hooks_with_kwargs, module._forward_hooks_always_called
    return [
        (hook, {"with_kwargs": key in with_kwargs, "always_call": key in always})
        for key, hook in module._forward_hooks.items()
    ]


# Autograd

_PASS, _NODE = "torch._C:_current_graph_task_id", "torch._C:_current_autograd_node"
_ENGINE = "torch.autograd:Variable._execution_engine"
current_backward_pass: Callable[[], int] = _find(_PASS)
after_backward_pass = _find(f"{_ENGINE}.queue_callback")
running_node = _find(_NODE)
current_frames = sys._current_frames
# In the stack of each thread that runs a backward pass.
engine_code = getattr(_resolve("torch.autograd.graph:_engine_run_backward"), "__code__", None)
_reaches_every_leaf = _find(f"{_ENGINE}.is_checkpoint_valid", _no)


def in_compiled_autograd() -> bool:
    """Its graph reads each `.grad` first and assigns it last, which undoes any write between."""
    loaded = sys.modules.get("torch._dynamo.compiled_autograd")
    return loaded is not None and getattr(loaded, "in_compiled_autograd_region", True)


def is_asked_for(leaf: Tensor) -> bool:
    """Whether `autograd.grad` or `backward(inputs=...)` names it, in the pass that is under way."""
    return _reaches_every_leaf is not _no and not _reaches_every_leaf() and is_reached(leaf)


@_needs("torch._C:_will_engine_execute_node", otherwise=_no)
def is_reached(leaf: Tensor) -> bool:
    """Whether the pass that is under way comes to it, if only with None."""
    if not leaf.requires_grad or in_compiled_autograd():
        return False
    try:
        return torch._C._will_engine_execute_node(accumulator_of(leaf))
    except RuntimeError as error:  # its way of saying yes under `autograd.grad`
        return "leaf node" in str(error)


@_needs(_PASS, _NODE, otherwise=_no)
def may_write_grad() -> bool:
    """Whether a backward function may add to `.grad` by itself, in place of autograd.

    Not under `autograd.grad` or `backward(inputs=...)`, which reach only some leaves.
    """
    return _reaches_every_leaf() and current_backward_pass() >= 0 and not in_compiled_autograd()


@_needs("torch._guards:CompileContext.try_get", otherwise=torch.compiler.is_compiling)
def is_in_compiler() -> bool:
    """PyTorch 2.10's `is_compiling` is true only in the code that is being traced."""
    return torch.compiler.is_compiling() or torch._guards.CompileContext.try_get() is not None


@_needs("torch.autograd:Function._backward_cls", otherwise=_nothing)
def call_backward_directly(function: Any) -> None:
    """Spares each backward of an `autograd.Function` two calls of Python that only find it."""
    function._backward_cls.apply = function.backward


@_needs("torch.autograd:Function._backward_cls", otherwise=_nothing)
def hear_of_node_hooks(function: Any, before: Callable[[Any, Any], None]) -> None:
    """For the nodes of an `autograd.Function`. It spares `is_running_node_hooked` a probe."""

    def register(node: Any, original: Callable[..., Any], hook: Callable[..., Any]) -> Any:
        before(node, hook)
        node.was_hooked = True
        return original(node, hook)

    nodes = function._backward_cls
    nodes.was_hooked = False
    for name in "register_hook", "register_prehook":
        setattr(nodes, name, functools.partialmethod(register, getattr(nodes, name)))


def is_running_node_hooked() -> bool:
    """Whether a hook will see the gradients that it returns."""
    node = running_node()
    may_be = node is not None and getattr(node, "was_hooked", True)
    return may_be and has_node_hooks(node.register_hook)


gradient_hooks: Callable[[Tensor], tuple[object, ...]] = _needs(
    "torch:Tensor._backward_hooks",
    "torch:Tensor._post_accumulate_grad_hooks",
    otherwise=lambda tensor: (True,),
)(attrgetter("_backward_hooks", "_post_accumulate_grad_hooks"))


def has_gradient_hooks(tensor: Tensor) -> bool:
    return any(gradient_hooks(tensor))


def accumulator_of(leaf: Tensor) -> torch.autograd.graph.Node:
    with torch.inference_mode(False):  # in which PyTorch fails to find it
        return torch.autograd.graph.get_gradient_edge(leaf).node


_hooks = SimpleNamespace(next_id=0, epoch=0)


def hook_epoch() -> int:
    """It rises once Python has registered a hook anywhere, since all handles share one counter."""
    if (next_id := RemovableHandle.next_id) != _hooks.next_id:
        _hooks.epoch += 1
        _hooks.next_id = next_id
    return int(_hooks.epoch)


def has_node_hooks(register: Callable[..., Any]) -> bool:
    """Whether a node has hooks of the kind that `register` adds. Only a handle shows them."""
    with register(lambda *_: None) as handle:
        if handle.id == _hooks.next_id:  # this one begins no epoch
            _hooks.next_id = handle.id + 1
        return len(handle.hooks_dict_ref()) > 1


@_needs("torch:Tensor._version")
def version_of(tensor: Tensor) -> int:
    return tensor._version


# Tensors with no memory, and the operators that they answer

make_wrapper = _find("torch:Tensor._make_wrapper_subclass")
storage_address = _find("torch._C:_storage_address")
_forbid_writing = _find("torch._C:_set_throw_on_mutable_data_ptr")
# An operator that PyTorch lacks never arrives, so its rule is not missed.
to_copy = _find("torch:ops.aten._to_copy.default")
is_any_true = _find("torch:ops.aten._is_any_true")
foreach_zero = _find("torch:ops.aten._foreach_zero_.default")
foreach_norm = _find("torch:ops.aten._foreach_norm.Scalar")
foreach_mul = [_find(f"torch:ops.aten._foreach_mul_.{kind}") for kind in ("Tensor", "Scalar")]
unscale = _find("torch:ops.aten._amp_foreach_non_finite_check_and_unscale_.default")
CPU, STRIDED = torch.device("cpu"), torch.strided
NO_MEMORY = "a recorded gradient has no memory of its own: use its to_dense()"


_FORBID_ACCESS = "_set_storage_data_ptr_access_error_msg"


def _forbid_access_by_flags(storage: int, message: str) -> None:
    """Older builds for the CPU lack the function, but a storage has the same three flags."""
    ctypes.memset(storage + _place_of_flags(), True, 3)


@functools.cache
def _place_of_flags() -> int:
    """A probe finds the two that forbid writing. The next one must then forbid reading."""
    probe, size = torch.empty(1, device=CPU), 64  # bytes, fewer than a storage object has
    address = storage_address(probe)
    before = ctypes.string_at(address, size)
    _forbid_writing(probe)
    flags = [at for at, byte in enumerate(ctypes.string_at(address, size)) if byte != before[at]]
    if len(flags) == 2 and flags[1] == flags[0] + 1:
        ctypes.memset(address + flags[0], True, 3)
        try:
            probe.clone()
        except RuntimeError:
            return flags[0]
    _refusal(f"torch._C:{_FORBID_ACCESS}")()


forbid_access = getattr(torch._C, _FORBID_ACCESS, _forbid_access_by_flags)


def tensor_without_memory(
    cls: type, shape: Sequence[int], strides: Sequence[int] | None, dtype: torch.dtype
) -> Any:
    """Native code that asks for its data gets an exception, where it would get a null pointer."""
    tensor = make_wrapper(cls, shape, strides, dtype=dtype, device=CPU)
    forbid_access(storage_address(tensor), NO_MEMORY)
    return tensor


@_needs("torch:ops.aten.add.Tensor._schema")
def arguments_of(operator: Any) -> Any:
    return operator._schema.arguments


@_needs("torch:Tensor._indices", "torch:Tensor._values")
def sparse_entries(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Its indices and values, coalesced or not."""
    return tensor._indices(), tensor._values()


# Activation checkpointing

CheckpointFrame = _find("torch.utils.checkpoint:_CheckpointFrame")
is_forward_ad_enabled: Callable[[], bool] = _find("torch._C:_is_fwd_grad_enabled")
_TOP_HOOKS = "torch._C:_autograd._top_saved_tensors_default_hooks"
top_saved_tensors_hooks = _find(_TOP_HOOKS)
pop_saved_tensors_hooks = _find("torch._C:_autograd._pop_saved_tensors_default_hooks")
push_saved_tensors_hooks = _find("torch._C:_autograd._push_saved_tensors_default_hooks")


# DistributedDataParallel

_ACTIVE_WRAPPER = "torch.nn.parallel:DistributedDataParallel._active_ddp_module"


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _refuse_if_distributed() -> None:
    if is_distributed():
        _refusal(_ACTIVE_WRAPPER)()


@_needs(_ACTIVE_WRAPPER, otherwise=_refuse_if_distributed)
def running_data_parallel() -> DistributedDataParallel | None:
    """The wrapper whose forward is under way."""
    return DistributedDataParallel._active_ddp_module


# One node for many lookups

_KEEPS_GRAPH = "torch._C:_autograd._get_current_graph_task_keep_graph"
keeps_graph: Callable[[], bool] = _find(_KEEPS_GRAPH)
_TAKES_HOOKS = "torch._C:_FunctionBase._register_hook_dict"
_take_hooks = _find(_TAKES_HOOKS)


def skip_late_hooks_without_gradient(table: Any) -> None:
    """Autograd runs a leaf's post-accumulate hooks even if all that reaches it is None."""
    hooks = table._post_accumulate_grad_hooks

    def before(grads: Sequence[Tensor | None]) -> None:
        handle.remove()
        if grads[0] is None:  # the stand-ins put the hooks back. This may run twice in a row
            own = {key: getattr(hook, "stands_for", hook) for key, hook in hooks.items()}
            for key, hook in own.items():
                hooks[key] = lambda _: hooks.update(own)
                hooks[key].stands_for = hook

    handle = accumulator_of(table).register_prehook(before)


def register_first_hook(leaf: Any, hook: Callable[[Tensor | None], Tensor | None]) -> Any:
    """Autograd reads the hooks in the order of their insertion, which `move_to_end` leaves."""
    handle = leaf.register_hook(hook)
    hooks = leaf._backward_hooks
    hooks.update({key: hooks.pop(key) for key in list(hooks) if key != handle.id})
    return handle


def keep_hooks_in(dictionary: Callable[[], object], node: Any) -> None:
    """Chooses the class that holds the hooks of each of this node's outputs."""

    def take_hooks(output: Any) -> None:
        output._backward_hooks = dictionary()
        _take_hooks(output.grad_fn, output)

    node._register_hook_dict = take_hooks


@_needs(
    *(_KEEPS_GRAPH, _PASS, _NODE, _ACTIVE_WRAPPER, f"{_ENGINE}.queue_callback", _TOP_HOOKS),
    *("torch:Tensor._version", "torch:Tensor._backward_hooks", "torch.nn:Module()._parameters"),
    *("torch:Tensor._post_accumulate_grad_hooks", "torch:Tensor._cdata", _TAKES_HOOKS),
    otherwise=_nothing,
)
def obstacles_to_sharing() -> tuple[object, ...] | None:
    """What `may_share_node` in csrc/eager/siblings.cpp asks, or None if no node can be shared."""
    return top_saved_tensors_hooks, current_backward_pass, DistributedDataParallel


# An optimizer's hooks

_global_step_hooks = [
    _resolve(f"torch.optim.optimizer:_global_optimizer_{kind}_hooks") for kind in ("pre", "post")
]


def has_step_hooks(optimizer: object, ignored: object) -> bool:
    """Whether its `step` would call any hook but `ignored`."""
    own = (
        vars(optimizer).get("_optimizer_step_pre_hooks"),
        vars(optimizer).get("_optimizer_step_post_hooks"),
    )
    for hooks in (*own, *_global_step_hooks):
        if not isinstance(hooks, dict) or (hooks and list(hooks.values()) != [ignored]):
            return True
    return False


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
