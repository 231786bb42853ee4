"""Switches a model's modules to ours, and back."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.nn.utils import parametrize

from bagjit import _torchrec, nn
from bagjit._operations import _siblings
from bagjit.nn._drop_in import was_built_as_ours
from bagjit.nn._dynamic import DynamicTable
from bagjit.nn._quantized import QuantizedTable
from bagjit.nn._table_names import name_table

Model = TypeVar("Model", bound=torch.nn.Module)

_REPLACEMENTS: dict[Any, Any] = {
    torch.nn.Embedding: nn.Embedding,
    torch.nn.EmbeddingBag: nn.EmbeddingBag,
    torch.nn.LayerNorm: nn.LayerNorm,
    torch.nn.RMSNorm: nn.RMSNorm,
}
_ORIGINALS = {ours: original for original, ours in _REPLACEMENTS.items()}


def convert(model: Model, *, on_skip: Callable[[str, str], object] | None = None) -> Model:
    """Makes each Embedding, EmbeddingBag, LayerNorm and RMSNorm in `model` run on bagjit.

    A module's class changes, so its parameters, hooks and attributes stay the same objects.
    TorchRec's EmbeddingBagCollection and EmbeddingCollection keep their class, and become one call.
    It warns if it converts none, unless all were converted before.

    Args:
        model: Any module, on the CPU or the meta device.
        on_skip: Gets the name of each module that is left alone, and the reason. It may be `print`.
    """
    converted = ours = 0
    skipped = []
    for name, module in model.named_modules():
        if isinstance(module, (*_ORIGINALS, DynamicTable)) or _torchrec.is_converted(module):
            ours += 1
        elif (reason := _reason_to_skip(module)) is not None:
            skipped.append(f"{name or 'the model'} {reason}")
            if on_skip is not None:
                on_skip(name, reason)
        elif (replacement := _replacement(type(module))) is not None:
            module.__class__ = replacement
            converted += 1
        elif _torchrec.class_of(module) is not None:
            _torchrec.convert(module)
            converted += 1
    tables = {
        n: m for n, m in model.named_modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)
    }
    for name, table in tables.items():
        name_table(table, name)
    _siblings.join(list(tables.values()))
    if not converted and (skipped or not ours):
        why = "it has no Embedding, EmbeddingBag, LayerNorm or RMSNorm"
        if skipped:
            why = f"{skipped[0]} (on_skip=print lists all {len(skipped)} that were left alone)"
        warnings.warn(f"bagjit.convert converted no module: {why}", stacklevel=2)
    return model


def revert(model: Model, *, everything: bool = False) -> Model:
    """Undoes `convert`: gives each module that it changed its former class, and changes no more.

    Args:
        model: It is changed in place, and returned.
        everything: Whether a module that was built as `bagjit.nn.Embedding`, `EmbeddingBag`,
            `LayerNorm` or `RMSNorm` also becomes PyTorch's.
    """
    for module in model.modules():
        _siblings.leave(module)
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            name_table(module, "")
        if _torchrec.is_converted(module) and not _torchrec.is_sharded(module):
            _torchrec.revert(module)
        if everything or not was_built_as_ours(module):
            cls = type(module)
            if not parametrize.is_parametrized(module):
                module.__class__ = _original(cls)
            elif (base := _original(cls.__base__)) is not cls.__base__:
                # Parametrized since: PyTorch has put a class of its own on top of ours.
                module.__class__ = type(cls.__name__, (base,), dict(vars(cls)))
    return model


def _reason_to_skip(module: torch.nn.Module) -> str | None:
    """None for a module that can be converted, and for one of a kind that we do not have."""
    if _torchrec.class_of(module) is not None:
        return "has its own forward" if _torchrec.has_own_forward(module) else _off_cpu(module)
    cls = type(module)
    original = next((original for original in _REPLACEMENTS if issubclass(cls, original)), None)
    if original is None:
        name = getattr(module, "original_name", cls.__name__)  # a scripted module's former class
        for kind in ("LayerNorm", "RMSNorm", "EmbeddingBag", "Embedding"):
            if name.endswith(kind) and not isinstance(module, QuantizedTable):
                return f"has the class {cls.__name__}, which is no subclass of torch.nn.{kind}"
        return None
    if cls.forward is not original.forward or "forward" in vars(module):
        return "has its own forward"
    if parametrize.is_parametrized(module):
        return "is parametrized"
    return _off_cpu(module)


def _off_cpu(module: torch.nn.Module) -> str | None:
    for parameter in module.parameters():
        if not (parameter.is_cpu or parameter.is_meta):
            return f"is on {parameter.device}, not on the CPU"
    return None


def _original(cls: Any) -> Any:
    return _ORIGINALS.get(cls) or vars(cls).get("_converted_from", cls)


def _replacement(cls: Any) -> Any:
    for original, ours in _REPLACEMENTS.items():
        if issubclass(cls, original) and cls.forward is original.forward:
            return ours if cls is original else _with_our_forward(cls, ours)
    return None


@functools.cache
def _with_our_forward(cls: type, ours: type) -> type:
    """A user's subclass keeps everything that it adds."""

    def reduce(module: torch.nn.Module, protocol: int) -> tuple[object, ...]:
        return _new_module, (cls,), module.__getstate__()  # pickle cannot find this class by name

    members = {"__reduce_ex__": reduce, "__module__": cls.__module__, "_converted_from": cls}
    return type(cls.__name__, (cls, ours), members)


def _new_module(cls: type) -> object:
    """Pickles name this function, so it must keep its name and place."""
    return object.__new__(_replacement(cls) or cls)
