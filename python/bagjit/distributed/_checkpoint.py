"""Checkpoints that load at any world size, and that no failure destroys."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.stateful import Stateful
from torch.optim import Optimizer

from bagjit._ids._maps import IdMap, keys_of
from bagjit._pytorch._packed_rows import table_of
from bagjit._tables import unwrapped
from bagjit.distributed import _folders, _model_state, _optimizer_state, _storage
from bagjit.distributed._chunks import has_plain_values
from bagjit.distributed._exchange import Exchange
from bagjit.distributed._optimizer_state import describe, settings_of
from bagjit.distributed._storage import Draft, Pickled, Stored, plain_errors
from bagjit.distributed._undo import state_on_disk
from bagjit.optim._combined import parts_of, restored_on_error

# A load reads this much of the matrices into new memory. It could not hold large tables twice.
STAGED_BYTES = 64 << 20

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

    It removes only what earlier saves wrote at that very path, as each folder's `.bagjit-receipt`
    shows, so your own files stay, and so does a checkpoint that you copied, moved or renamed. A
    save that fails removes all that it made, and the next save removes what a killed one left.

    It refuses what would not load: an `extra` that does not unpickle, ranks that differ in their
    path, model or optimizers, a `group` that lacks some shard, and optimizer state of a row-wise
    table that is not divided by rows, such as Adafactor's.

    Args:
        path: A directory that all ranks share. The checkpoint is a new folder in it. What earlier
            saves wrote there is removed once it is complete, and stays if it fails.
        model: It may be a plain one in a process without torch.distributed.
        optimizers: One, several or none.
        extra: Any object that pickles, such as a step number, or one whose `state_dict()` is to be
            saved, such as a scheduler. Rank 0's is kept.
        group: The process group, if it is not the default one.
    """
    exchange = Exchange(group)
    with exchange.together():
        root = Path(path)
        model, optimizers = _unwrap(model, optimizers)
        settings = [settings_of(each) for each in optimizers]
        entries = _model_state.entries_of(model.state_dict())
        entries |= _optimizer_state.state_entries(model, optimizers)
        entries = {k: v if has_plain_values(v) else Pickled(k, v) for k, v in entries.items()}
        if exchange.rank == 0:
            header = {"version": _storage.VERSION, "optimizers": settings}
            extra = extra.state_dict() if isinstance(extra, Stateful) else extra
            entries["bagjit"] = Pickled("the optimizers' settings", header)
            entries["extra"] = Pickled("extra", extra)
    if rank := exchange.first_to_differ(repr(describe(settings))):
        raise ValueError(f"ranks 0 and {rank} have different optimizers or parameter groups")

    with _new_folder(root, exchange) as (folder, earlier):
        draft = Draft(folder, exchange)
        metadata = draft.write(entries)
        with exchange.together(), plain_errors(f"cannot save {folder}"):
            _model_state.check(entries, metadata)
        with exchange.together():
            if exchange.rank == 0:
                draft.commit()
    with exchange.together():
        _folders.remove(filter(_folders.is_own, earlier))


@contextlib.contextmanager
def _new_folder(root: Path, exchange: Exchange) -> Iterator[tuple[Path, list[Path]]]:
    """A folder that all ranks see, and on rank 0 the others. It is gone if the block fails."""
    with contextlib.ExitStack() as undone_on_error:
        name, earlier = "", []
        with exchange.together():
            if exchange.rank == 0:
                undone_on_error.enter_context(_folders.new_directories(root))
                name = _folders.next_folder(root).name
                earlier = list(_folders.numbered_folders(root).values())
                # What killed saves left cannot be loaded, and may hold the space that this needs.
                own = filter(_folders.is_own, earlier)
                _folders.remove(each for each in own if not _folders.is_complete(each))
                undone_on_error.enter_context(_folders.new_folder(root / name))
        folder = root / exchange.gather_text(name)[0]
        with exchange.together():
            # Trying to make it also tells an NFS client to forget that it was missing.
            undone_on_error.enter_context(_folders.new_directories(root))
        if rank := exchange.first_to_differ(repr(_folders.receipt_of(folder))):
            raise RuntimeError(f"rank {rank} does not see {name}: the ranks must share the path")
        yield folder, earlier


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
    if there is no complete checkpoint. A load that raises has changed nothing, on any rank.

    Every byte is checked before the first write. Tables past the first 64 MiB are then read in
    place, so their former values and optimizer state wait on disk until the load is complete: in a
    file without a name in `TMPDIR`, or else in `path`. If neither has room, the load is refused.

    Args:
        path: The directory that `save` was given.
        model: Sharded or plain.
        optimizers: Those that were saved, in their order.
        group: The process group, if it is not the default one.
    """
    exchange = Exchange(group)
    with contextlib.ExitStack() as open_files:
        with exchange.together():
            model, optimizers = _unwrap(model, optimizers)
            stored = Stored(_folders.last_complete(Path(path)), open_files)
            settings = stored.header["optimizers"]
            theirs, ours = describe(settings), describe([settings_of(each) for each in optimizers])
            if ours and ours != theirs:
                raise ValueError(f"the checkpoint's optimizers are {theirs}, not {ours}")
            state = model.state_dict()
            rooms = _optimizer_state.rooms_for_state(model, optimizers, stored.metadata)
            read, large = _rooms_to_read(state, rooms, stored.metadata)
            stored.check(large)
            stored.read(read)
        if exchange.first_to_differ(stored.identity):
            raise RuntimeError(f"the ranks see different checkpoints in {path}: they must share it")

        with contextlib.ExitStack() as undone_on_error:
            with exchange.together():
                tables = {key: value for key, value in large.items() if key not in rooms}
                undone_on_error.enter_context(state_on_disk(optimizers, STAGED_BYTES, Path(path)))
                undone_on_error.enter_context(restored_on_error(optimizers))
                undone_on_error.enter_context(
                    _model_state.restored_on_error(model, state, read, tables, Path(path))
                )
            with exchange.together():
                if large:
                    stored.fill(large)
                _model_state.load(model, state, read)
                for optimizer, saved in zip(optimizers, settings, strict=False):
                    _optimizer_state.load_settings(optimizer, saved)
                for key, room in rooms.items():
                    room.optimizer.state[room.param][room.name] = room.holding(read.get(key))
                for module in model.modules():
                    if isinstance(keys := keys_of(module), IdMap):
                        keys._tracker.fit_loaded_optimizers(table_of(module))
    return read["extra"]


def _rooms_to_read(
    state: dict[str, Any], rooms: dict[str, _optimizer_state.Room], metadata: Metadata
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Rooms in new memory, and the large matrices that are read in place."""
    entries = _model_state.entries_of(state)
    _model_state.check(entries, metadata)
    for key, (_, param, _, tensor) in rooms.items():
        if tensor is None or tensor.shape[:1] != (0,):
            entries[key] = None if tensor is None else _optimizer_state.state_entry(tensor, param)
    staged, large = {"extra": _new_room("extra", metadata)}, {}
    for key in _model_state.of_other_size(entries, metadata):
        if len(entries.pop(key)):  # this rank holds the table
            staged[key] = _new_room(key, metadata)
    bytes_left = STAGED_BYTES
    for key, value in entries.items():
        if not _model_state.fixes_its_shape(key, value, metadata):
            staged[key] = _new_room(key, metadata)
        elif type(value) is not Tensor or (value.ndim > 1 and value.nbytes > bytes_left):
            large[key] = value
        else:
            staged[key] = value if key in rooms else _model_state.room_like(value)
            bytes_left -= value.nbytes if value.ndim > 1 else 0
    return staged, large


def _unwrap(model: nn.Module, optimizers: Optimizers) -> tuple[nn.Module, list[Optimizer]]:
    return unwrapped(model), parts_of(
        [optimizers] if isinstance(optimizers, Optimizer) else optimizers
    )


def _new_room(key: str, metadata: Metadata) -> Tensor | None:
    stored = metadata.state_dict_metadata[key]
    if isinstance(stored, TensorStorageMetadata):
        return torch.empty(stored.size, dtype=stored.properties.dtype, device="cpu")
    return None
