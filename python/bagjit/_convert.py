"""Switches a model's modules to ours."""

import functools
from typing import Any, TypeVar

import torch
from torch.nn.utils import parametrize

from bagjit import nn

Model = TypeVar("Model", bound=torch.nn.Module)

_REPLACEMENTS: dict[Any, Any] = {
    torch.nn.Embedding: nn.Embedding,
    torch.nn.EmbeddingBag: nn.EmbeddingBag,
    torch.nn.LayerNorm: nn.LayerNorm,
    torch.nn.RMSNorm: nn.RMSNorm,
}


def convert(model: Model) -> Model:
    """Makes each Embedding, EmbeddingBag, LayerNorm and RMSNorm in `model` run on bagjit.

    Only a module's class changes, so its parameters, hooks and attributes stay the same objects.
    A module that is off the CPU, is parametrized or has its own `forward` is left alone.
    """
    for module in model.modules():
        replacement = _replacement(type(module))
        if (
            replacement is not None
            and "forward" not in vars(module)
            and not parametrize.is_parametrized(module)
            and all(parameter.is_cpu for parameter in module.parameters())
        ):
            module.__class__ = replacement
    return model


def _replacement(cls: Any) -> Any:
    for original, ours in _REPLACEMENTS.items():
        if issubclass(cls, original) and cls.forward is original.forward:
            return ours if cls is original else _with_our_forward(cls, ours)
    return None


@functools.cache
def _with_our_forward(cls: type, ours: type) -> type:
    """A user's subclass keeps everything that it adds."""

    def reduce(module: torch.nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_module, (cls,), module.__getstate__()  # pickle cannot find this class by name

    return type(cls.__name__, (cls, ours), {"__reduce_ex__": reduce, "__module__": cls.__module__})


def _new_module(cls: type) -> object:
    """Pickles name this function, so it must keep its name and place."""
    return object.__new__(_replacement(cls) or cls)
