"""Checkpoints that load at any world size, and that no failure destroys."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.stateful import Stateful
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from bagjit.distributed import _folders, _optimizer_state, _storage
from bagjit.distributed._chunks import whole_in_chunks
from bagjit.distributed._exchange import Exchange
from bagjit.distributed._optimizer_state import describe, settings_of
from bagjit.distributed._storage import Draft, Pickled, Stored, plain_errors
from bagjit.distributed._table import TableShard
from bagjit.nn._quantized import QuantizedTable
from bagjit.nn._quantized_layout import require_layout

Optimizers = Optimizer | Sequence[Optimizer]


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizers: Optimizers = (),
    *,
    extra: Any = None,
    group: dist.ProcessGroup | None = None,
) -> None:
    """Saves a model, sharded or plain, with its optimizers. Every rank must call it.

    The checkpoint is a new folder in the directory `path`. Earlier ones there are removed once it
    is complete, and stay if it fails. `extra` is any object that pickles, such as a step number, or
    one whose `state_dict()` is to be saved, such as a scheduler. Rank 0's is kept.
    """
    exchange = Exchange(group)
    with exchange.together():
        root = Path(path)
        model, optimizers = _unwrap(model, optimizers)
        settings = [settings_of(each) for each in optimizers]
        entries = _model_entries(model.state_dict())
        entries |= _optimizer_state.state_entries(model, optimizers)
        entries = {k: v if isinstance(v, Tensor) else Pickled(k, v) for k, v in entries.items()}
        earlier = {}
        if exchange.rank == 0:
            header = {"version": _storage.VERSION, "optimizers": settings}
            extra = extra.state_dict() if isinstance(extra, Stateful) else extra
            entries["bagjit"] = Pickled("the optimizers' settings", header)
            entries["extra"] = Pickled("extra", extra)
            root.mkdir(parents=True, exist_ok=True)
            earlier = _folders.numbered_folders(root)
            # What killed saves left may hold the space that this one needs.
            _folders.remove(each for each in earlier.values() if not _folders.is_complete(each))
    if rank := exchange.first_to_differ(repr(describe(settings))):
        raise ValueError(f"ranks 0 and {rank} have different optimizers or parameter groups")
    folder = root / exchange.gather_text(_folders.folder_name(max(earlier, default=0) + 1))[0]

    try:
        draft = Draft(folder, exchange)
        metadata = draft.write(entries)
        with exchange.together(), plain_errors(f"cannot save {folder}"):
            _check_model(entries, metadata)
        with exchange.together():
            if exchange.rank == 0:
                draft.commit()
    except BaseException:
        if exchange.rank == 0:
            _folders.remove([folder])
        raise
    with exchange.together():
        _folders.remove(each for each in earlier.values() if _folders.is_complete(each))


def load(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizers: Optimizers = (),
    *,
    group: dist.ProcessGroup | None = None,
) -> Any:
    """Loads the last complete checkpoint in `path`, in place, and returns its `extra`.

    Every rank must call it. The world size and the plan may differ from those that saved it, and
    the model may be a plain one in a process without torch.distributed. Raises FileNotFoundError
    if there is no complete checkpoint. One that is damaged or does not fit changes nothing.
    """
    exchange = Exchange(group)
    with exchange.together():
        model, optimizers = _unwrap(model, optimizers)
        folder = _folders.last_complete(Path(path))
        stored = Stored(folder)
        settings = stored.header["optimizers"]
        theirs, ours = describe(settings), describe([settings_of(each) for each in optimizers])
        if ours and ours != theirs:
            raise ValueError(f"the checkpoint's optimizers are {theirs}, not {ours}")
        model_state = model.state_dict()
        entries = _model_entries(model_state)
        _check_model(entries, stored.metadata)
        _check_layouts(stored, model)

        rooms = _optimizer_state.rooms_for_state(model, optimizers, stored.metadata)
        for key, (_, param, _, tensor) in rooms.items():
            entries[key] = None if tensor is None else _optimizer_state.state_entry(tensor, param)
        in_place = {k: v for k, v in entries.items() if _is_read_in_place(k, v, stored.metadata)}
        stored.check(in_place)
        # These come first, because an object may fail to unpickle.
        keys = ["extra", *(entries.keys() - in_place.keys())]
        objects = stored.read({key: _new_room(key, stored.metadata) for key in keys})
    if exchange.first_to_differ(stored.identity):
        raise RuntimeError(f"the ranks see different checkpoints in {path}: they must share it")

    with _optimizer_state.restored_on_error(optimizers), exchange.together():
        for optimizer, saved in zip(optimizers, settings, strict=False):
            _optimizer_state.load_settings(optimizer, saved)
    with exchange.together(), plain_errors("the model is partly loaded, and must be loaded again"):
        stored.fill(in_place)
        for key, room in rooms.items():
            room.optimizer.state[room.param][room.name] = objects.get(key, room.tensor)
        for key, value in model_state.items():
            model_state[key] = objects.get(f"model.{key}", value)
        model.load_state_dict(model_state)  # for hooks and extra state: the tensors are in place
    return objects["extra"]


def _unwrap(model: nn.Module, optimizers: Optimizers) -> tuple[nn.Module, list[Optimizer]]:
    """Without wrappers, so that the keys are those of the plain model."""
    model = getattr(model, "_orig_mod", model)  # from torch.compile
    if isinstance(model, DistributedDataParallel):
        return _unwrap(model.module, optimizers)
    return model, [optimizers] if isinstance(optimizers, Optimizer) else list(optimizers)


def _model_entries(state: dict[str, Any]) -> dict[str, Any]:
    return {
        f"model.{key}": whole_in_chunks(value) if isinstance(value, Tensor) else value
        for key, value in state.items()
    }


def _is_read_in_place(key: str, value: Any, metadata: Metadata) -> bool:
    """A module's extra state is not: it may have had any type and shape when it was saved."""
    is_tensor = isinstance(metadata.state_dict_metadata[key], TensorStorageMetadata)
    return is_tensor and isinstance(value, Tensor) and not key.endswith("._extra_state")


def _new_room(key: str, metadata: Metadata) -> Tensor | None:
    stored = metadata.state_dict_metadata[key]
    if isinstance(stored, TensorStorageMetadata):
        return torch.empty(stored.size, dtype=stored.properties.dtype, device="cpu")
    return None


def _check_model(entries: dict[str, Any], metadata: Metadata) -> None:
    saved = metadata.state_dict_metadata
    for key in sorted(key for key in entries.keys() | saved.keys() if key.startswith("model.")):
        if key not in saved or key not in entries:
            has, lacks = ("checkpoint", "model") if key in saved else ("model", "checkpoint")
            raise ValueError(f"the {has} has {key}, and the {lacks} does not")
        stored, value = saved[key], entries[key]
        if isinstance(stored, TensorStorageMetadata) and _is_read_in_place(key, value, metadata):
            shape = list(getattr(value, "global_shape", value.shape))
            if shape != list(stored.size):
                raise ValueError(f"{key} is {shape}, but {list(stored.size)} in the checkpoint")
            if value.is_meta:
                raise ValueError(f"{key} is on the meta device: shard it or call to_empty first")
            if sum(math.prod(chunk.sizes) for chunk in stored.chunks) != math.prod(shape):
                raise ValueError(f"{key} lacks rows: `group` must hold every rank that has some")


def _check_layouts(stored: Stored, model: nn.Module) -> None:
    """Two quantized formats can share a shape, and the tables are about to be read in place."""
    own = {
        f"model.{name}." if name else "model.": module.layout
        for name, module in model.named_modules()
        if isinstance(module, QuantizedTable | TableShard) and hasattr(module, "layout")
    }
    if not own:
        return
    saved = stored.read({p + "layout": torch.empty_like(layout) for p, layout in own.items()})
    for prefix, layout in own.items():
        require_layout(saved, prefix, layout.tolist())
