"""Whether a kernel may stand for a module, or the module has to be called."""

from collections.abc import Iterable

import torch
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from bagjit._ids._maps import keys_of
from bagjit._pytorch._torch_private import (
    forward_hooks,
    forward_pre_hooks,
    has_global_hooks,
    has_hooks,
)

# Hooks that compute a module's weight before each call.
WEIGHT_HOOKS = BasePruningMethod, SpectralNorm, WeightNorm
# The `forward` of each class whose arithmetic the kernels know. Ours add theirs.
known_forwards: set[object] = {
    cls.forward
    for cls in (torch.nn.Embedding, torch.nn.EmbeddingBag, torch.nn.LayerNorm, torch.nn.RMSNorm)
}


def is_plain_class(cls: type[torch.nn.Module]) -> bool:
    return cls.forward in known_forwards and cls.__call__ is torch.nn.Module.__call__


def has_own_forward(module: torch.nn.Module) -> bool:
    return not is_plain_class(type(module)) or "forward" in module.__dict__


def has_weight_hooks(module: torch.nn.Module) -> bool:
    return any(isinstance(hook, WEIGHT_HOOKS) for hook, _ in forward_pre_hooks(module))


def has_call_hooks(module: torch.nn.Module) -> bool:
    """Whether a forward hook does more than compute its weight."""
    hooks = *forward_pre_hooks(module), *forward_hooks(module)
    return not all(isinstance(hook, WEIGHT_HOOKS) for hook, _ in hooks)


def are_plain(modules: Iterable[torch.nn.Module], or_keyed: bool = False) -> bool:
    """Whether calling each module would run known arithmetic and nothing else.

    A parametrized module is plain, since reading its weight does the work. `or_keyed` is for
    a caller that translates raw ids.
    """
    for module in modules:
        if has_own_forward(module) or has_hooks(module) or (not or_keyed and keys_of(module)):
            return False
    return not has_global_hooks()


def copy_hooks(source: torch.nn.Module, target: torch.nn.Module) -> None:
    """Gives the forward hooks of a module to the one that takes its place."""
    for hook, options in forward_pre_hooks(source):
        if not isinstance(hook, WEIGHT_HOOKS):
            target.register_forward_pre_hook(hook, **options)
    for hook, options in forward_hooks(source):
        target.register_forward_hook(hook, **options)
    if has_hooks(target):
        # Hooks read what their users put on the module, such as a name or an observer.
        standard = *torch.nn.EmbeddingBag.__constants__, "parametrizations"
        for name, value in (vars(source) | dict(source.named_children())).items():
            if not (name.startswith("_") or name in standard or hasattr(target, name)):
                setattr(target, name, value)
