"""Fills a model on the meta device with the tensors of a saved state."""

from collections.abc import Mapping
from typing import TypeVar

from torch import Tensor
from torch.nn import Module, Parameter

from bagjit._ids._data_parallel import MAP_BUFFER

Model = TypeVar("Model", bound=Module)


def load_quantized(model: Model, state: Mapping[str, Tensor]) -> Model:
    """Gives `model` the tensors of `state` as its own, with no copy, and returns it.

    Tied weights stay tied, and the state may hold each once. Floats take the model's types.

    Args:
        model: Built on the meta device, and passed through `quantize` as the saved one was.
        state: From `torch.load` or safetensors. It must also hold the buffers on the meta device
            that a `state_dict` leaves out, so save those from `named_buffers()` with it.
    """
    own: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    own |= model.named_buffers(remove_duplicate=False)
    filled = dict(state)
    for names in _tied_names(own):
        if saved := [state[name] for name in names if name in state]:
            filled |= dict.fromkeys(names, _in_place_of(own[names[0]], saved[-1]))
        elif own[names[0]].is_meta:
            raise ValueError(
                f"{names[0]} is on the meta device, and the state lacks it. For a buffer that "
                "state_dict leaves out, save model.state_dict() | dict(model.named_buffers())"
            )
    left_out = {name: filled.pop(name, own[name]) for name in own.keys() - model.state_dict()}
    model.load_state_dict(filled, assign=True)
    for name, buffer in left_out.items():
        path, _, attribute = name.rpartition(".")
        if attribute != MAP_BUFFER:  # a view of the `id_map`, which is loaded by now
            setattr(model.get_submodule(path), attribute, buffer)
    return model


def _tied_names(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """Meta tensors have no address, so their storages tell which are one."""
    groups: dict[object, list[str]] = {}
    for name, tensor in tensors.items():
        place: object = id(tensor)
        if tensor.is_meta:
            place = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        groups.setdefault(place, []).append(name)
    return list(groups.values())


def _in_place_of(own: Tensor, saved: Tensor) -> Tensor:
    if not (own.is_floating_point() and saved.is_floating_point()):
        return saved  # `load_state_dict` refuses packed bytes for floats, and floats for them
    saved = saved.detach().to(own.dtype)
    return Parameter(saved, own.requires_grad) if isinstance(own, Parameter) else saved
