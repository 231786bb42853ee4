"""A model in a checkpoint: its entries, and loading them so that a failure changes nothing."""

import contextlib
import copy
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from bagjit._pytorch._interrupts import without_interruption
from bagjit.distributed._chunks import as_matrix, whole_in_chunks
from bagjit.distributed._undo import Spare

_PREFIX = "model."


def entries_of(state: dict[str, Any]) -> dict[str, Any]:
    return {
        _PREFIX + key: _entry(key, value, state) if isinstance(value, Tensor) else value
        for key, value in state.items()
    }


def _entry(key: str, value: Tensor, state: dict[str, Any]) -> Tensor:
    """Packed rows are saved as a matrix. `check` keeps them from a model with no `layout`."""
    is_packed = value.dtype == torch.uint8 and key.removesuffix("weight") + "layout" in state
    return whole_in_chunks(as_matrix(value) if is_packed else value)


def fixes_its_shape(key: str, value: object, metadata: Metadata) -> bool:
    """A module's extra state does not: it may have had any type and shape when it was saved."""
    is_tensor = isinstance(metadata.state_dict_metadata[key], TensorStorageMetadata)
    return is_tensor and isinstance(value, Tensor) and not key.endswith("._extra_state")


def of_other_size(entries: dict[str, Any], metadata: Metadata) -> set[str]:
    """The keys of dynamic tables that were saved with other settings, and fit what they load."""
    keys = set()
    for prefix in (key.removesuffix("id_seed") for key in entries if key.endswith(".id_seed")):
        for key in prefix + "id_map", prefix + "weight":
            stored, value = metadata.state_dict_metadata.get(key), entries.get(key)
            if isinstance(stored, TensorStorageMetadata) and isinstance(value, Tensor):
                shape = tuple(getattr(value, "global_shape", value.shape))
                if stored.size != shape and stored.size[1:] == shape[1:] and not value.is_meta:
                    keys.add(key)
    return keys


def check(entries: dict[str, Any], metadata: Metadata) -> None:
    saved, refitted = metadata.state_dict_metadata, of_other_size(entries, metadata)
    for key in sorted(key for key in entries.keys() | saved.keys() if key.startswith(_PREFIX)):
        if key not in saved or key not in entries:
            has, lacks = ("checkpoint", "model") if key in saved else ("model", "checkpoint")
            raise ValueError(f"the {has} has {key}, and the {lacks} does not")
        stored, value = saved[key], entries[key]
        if isinstance(stored, TensorStorageMetadata) and fixes_its_shape(key, value, metadata):
            shape = list(getattr(value, "global_shape", value.shape))
            shape = list(stored.size) if key in refitted else shape
            if shape != list(stored.size):
                raise ValueError(f"{key} is {shape}, but {list(stored.size)} in the checkpoint")
            if value.is_meta:
                raise ValueError(f"{key} is on the meta device: shard it or call to_empty first")
            if sum(math.prod(chunk.sizes) for chunk in stored.chunks) != math.prod(shape):
                raise ValueError(f"{key} lacks rows: `group` must hold every rank that has some")


def room_like(entry: Tensor) -> Tensor:
    """For the same rows of the same table."""
    room = torch.empty_like(entry)
    vars(room).update(vars(entry))
    return room


def copies(entries: dict[str, Any]) -> dict[str, Any]:
    """Of those that are the model's."""
    return {
        key: value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)
        for key, value in entries.items()
        if key.startswith(_PREFIX)
    }


def load(model: nn.Module, state: dict[str, Any], read: dict[str, Any]) -> None:
    """Loads `state`, which is the model's own, with what was read in the place of its entries."""
    state = copy.copy(state)  # which keeps the modules' versions
    state.update({key: read[_PREFIX + key] for key in state if _PREFIX + key in read})
    model.load_state_dict(state)


@contextlib.contextmanager
def restored_on_error(
    model: nn.Module,
    state: dict[str, Any],
    read: dict[str, Any],
    large: dict[str, Tensor],
    checkpoint: Path,
) -> Iterator[None]:
    """Undoes `load` with the same arguments, and any write to the entries in `large`."""
    own = {_PREFIX + key: value for key, value in state.items() if _PREFIX + key in read}
    before = copies(own)
    tables = [getattr(value, "to_local", value.detach)() for value in large.values()]
    spare = Spare(tables, checkpoint) if tables else None

    def put_back() -> None:
        for number, table in enumerate(tables):
            assert spare is not None
            spare.put_back(number, table)

    try:
        yield
    except BaseException:
        with without_interruption():
            put_back()
            # A hook that refuses again does so at the same module, and none beyond it has changed.
            with contextlib.suppress(Exception, KeyboardInterrupt):
                load(model, state, copies(before))
            put_back()  # in case a hook writes to them
            for key, value in own.items():
                if isinstance(value, Tensor):
                    with contextlib.suppress(RuntimeError):  # then no load could write it either
                        value.detach().copy_(before[key])
        raise
