"""Checkpoints that load at any world size, on torch.distributed.checkpoint."""

import contextlib
import os
import re
import shutil
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from bagjit._ops import ops
from bagjit._record import shard_of
from bagjit.distributed._chunks import in_chunks
from bagjit.distributed._exchange import Exchange
from bagjit.distributed._table import RowsOfTable, TableShard
from bagjit.nn._quantized import QuantizedEmbeddingBag, require_layout

try:
    from torch.distributed.checkpoint.protocol import CheckpointableTensor
except ImportError as error:
    raise ImportError(
        f"bagjit.distributed needs PyTorch 2.14 or later, and this is {torch.__version__}"
    ) from error

_VERSION = 1
_FOLDER = re.compile(r"checkpoint-(\d{8,})")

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
    is complete. `extra` is any object that pickles, such as a step number; rank 0's is kept.
    """
    exchange = Exchange(group)
    root = Path(path)
    model, optimizers = _unwrap(model, optimizers)
    with exchange.together():
        root.mkdir(parents=True, exist_ok=True)
        earlier = _folders(root)
        header = {"version": _VERSION, "optimizers": [_settings(each) for each in optimizers]}
        entries = {"bagjit": header, "extra": extra, **_model_entries(model.state_dict())}
        for prefix, optimizer, param in _trained(model, optimizers):
            for name, value in optimizer.state.get(param, {}).items():
                entries[f"{prefix}.{name}"] = _state_entry(value, param)
    number = exchange.gather_text(str(max(earlier, default=0) + 1))[0]
    folder = root / f"checkpoint-{number:0>8}"

    with _plain_errors(f"cannot save {folder}"):
        dcp.save(
            entries, storage_writer=_Writer(folder), planner=_SavePlanner(), process_group=group
        )
    with exchange.together():
        if exchange.rank == 0:
            _flush(folder)
            _flush(root)
            for old in earlier.values():
                shutil.rmtree(old)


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
    if there is no complete checkpoint.
    """
    exchange = Exchange(group)
    model, optimizers = _unwrap(model, optimizers)
    with exchange.together():
        folder = _last_complete(Path(path))
        with _plain_errors(f"cannot load {folder}"):
            metadata = dcp.FileSystemReader(folder).read_metadata()
        header = _read_header(folder, metadata)
        _check_optimizers(header["optimizers"], optimizers)
        model_state = model.state_dict()
        entries = {"extra": None, **_model_entries(model_state)}
        _check_model(entries, metadata)
        _check_layouts(folder, model)
    if len(set(exchange.gather_text(folder.name))) > 1:
        raise RuntimeError(f"the ranks see different checkpoints in {path}: they must share it")

    with exchange.together():
        # This also frees the old state. The new one is read in place, since load_state_dict copies.
        for optimizer, saved in zip(optimizers, header["optimizers"], strict=False):
            optimizer.load_state_dict({"state": {}, "param_groups": saved["groups"]})
        states = _room_for_states(model, optimizers, metadata)
        for prefix, (_, param, state) in states.items():
            entries |= {f"{prefix}.{name}": _state_entry(state[name], param) for name in state}
        _read(folder, entries)

    def loaded(key: str, room: Any) -> Any:
        return room if isinstance(room, Tensor) else entries[key]

    for key, room in model_state.items():
        model_state[key] = loaded(f"model.{key}", room)
    model.load_state_dict(model_state)  # for hooks and extra state: the tensors are in place
    for prefix, (optimizer, param, state) in states.items():
        for name, room in state.items():
            optimizer.state[param][name] = loaded(f"{prefix}.{name}", room)
    return entries["extra"]


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """By default this holds a pickled Path, which other versions of Python cannot load."""


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self) -> None:
        super().__init__(
            flatten_state_dict=False, flatten_sharded_tensors=False, dedup_save_to_lowest_rank=True
        )

    def transform_object(self, write_item: dcp.WriteItem, object: Any) -> Any:
        # The writer clones a tensor that is only part of its storage, and keeps all clones to the
        # end. Through DLPack a chunk gets a storage of its own size, over the same memory.
        if isinstance(object, Tensor) and write_item.tensor_data is not None:
            return torch.from_dlpack(object.detach()) if object.is_contiguous() else object
        return super().transform_object(write_item, object)


def _read(folder: Path, entries: dict[str, Any]) -> None:
    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    with _plain_errors(f"cannot load {folder}"):
        dcp.load(entries, checkpoint_id=folder, planner=planner, no_dist=True)


@contextlib.contextmanager
def _plain_errors(what: str) -> Iterator[None]:
    """CheckpointException is no Exception, so that an ordinary `except` would miss it."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except dcp.CheckpointException as error:
        cause, _ = error.failures[min(error.failures)]
        raise RuntimeError(f"{what}: {cause}") from error
    except Exception as error:
        raise RuntimeError(f"{what}: {error}") from error


def _unwrap(model: nn.Module, optimizers: Optimizers) -> tuple[nn.Module, list[Optimizer]]:
    """Without wrappers, so that the keys are those of the plain model."""
    model = getattr(model, "_orig_mod", model)  # from torch.compile
    if isinstance(model, DistributedDataParallel):
        return _unwrap(model.module, optimizers)
    return model, [optimizers] if isinstance(optimizers, Optimizer) else list(optimizers)


def _folders(root: Path) -> dict[int, Path]:
    matches = map(_FOLDER.fullmatch, os.listdir(root) if root.is_dir() else ())
    return {int(match[1]): root / match[0] for match in matches if match}


def _last_complete(root: Path) -> Path:
    # The metadata is renamed into place after every rank has flushed its data.
    newest_first = [folder for _, folder in sorted(_folders(root).items(), reverse=True)]
    for folder in [*newest_first, root]:
        if (folder / ".metadata").is_file():
            return folder
    raise FileNotFoundError(f"{root} holds no complete checkpoint")


def _flush(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _read_header(folder: Path, metadata: Metadata) -> dict[str, Any]:
    if "bagjit" not in metadata.state_dict_metadata:
        raise ValueError(f"{folder} was not written by bagjit.distributed.save")
    entries: dict[str, Any] = {"bagjit": None}
    _read(folder, entries)
    header: dict[str, Any] = entries["bagjit"]
    if header["version"] != _VERSION:
        raise ValueError(
            f"{folder} has version {header['version']}, and this bagjit reads version {_VERSION}"
        )
    return header


def _model_entries(state: dict[str, Any]) -> dict[str, Any]:
    return {f"model.{key}": _whole_in_chunks(value) for key, value in state.items()}


def _whole_in_chunks(value: Any) -> Any:
    """A plain table is stored in chunks too: a rank that loads part of it reads only that part."""
    plain = type(value) is Tensor and not isinstance(value, CheckpointableTensor)
    if plain and value.dim() > 0 and value.numel() > 0:
        return in_chunks(value, 0, len(value))
    return value


def _state_entry(value: Any, param: Tensor) -> Any:
    shard = shard_of(param)
    by_row = isinstance(value, Tensor) and value.shape[:1] == param.shape[:1]
    if by_row and isinstance(shard, RowsOfTable):
        return in_chunks(value, shard.first_row, shard.table_rows)
    return _whole_in_chunks(value)


def _check_model(entries: dict[str, Any], metadata: Metadata) -> None:
    saved = metadata.state_dict_metadata
    for key in sorted(key for key in entries.keys() | saved.keys() if key.startswith("model.")):
        if key not in saved or key not in entries:
            has, lacks = ("checkpoint", "model") if key in saved else ("model", "checkpoint")
            raise ValueError(f"the {has} has {key}, and the {lacks} does not")
        stored, value = saved[key], entries[key]
        if isinstance(stored, TensorStorageMetadata):
            shape = list(getattr(value, "global_shape", value.shape))
            if shape != list(stored.size):
                raise ValueError(f"{key} is {shape}, but {list(stored.size)} in the checkpoint")
            if value.is_meta:
                raise ValueError(f"{key} is on the meta device: shard it or call to_empty first")


def _check_layouts(folder: Path, model: nn.Module) -> None:
    """Two quantized formats can share a shape, and the tables are about to be read in place."""
    own = {
        f"model.{name}." if name else "model.": module.layout
        for name, module in model.named_modules()
        if isinstance(module, QuantizedEmbeddingBag | TableShard) and hasattr(module, "layout")
    }
    if not own:
        return
    saved = {prefix + "layout": torch.empty_like(layout) for prefix, layout in own.items()}
    _read(folder, saved)
    for prefix, layout in own.items():
        require_layout(saved, prefix, layout.tolist())


def _settings(optimizer: Optimizer) -> dict[str, Any]:
    return {"class": type(optimizer).__name__, "groups": optimizer.state_dict()["param_groups"]}


def _check_optimizers(saved: list[dict[str, Any]], optimizers: list[Optimizer]) -> None:
    def describe(settings: list[dict[str, Any]]) -> list[str]:
        sizes = [[len(group["params"]) for group in each["groups"]] for each in settings]
        return [f"{s['class']} of {n} parameters" for s, n in zip(settings, sizes, strict=True)]

    theirs, ours = describe(saved), describe([_settings(each) for each in optimizers])
    if ours and ours != theirs:
        raise ValueError(f"the checkpoint's optimizers are {theirs}, not {ours}")


def _trained(
    model: nn.Module, optimizers: list[Optimizer]
) -> Iterator[tuple[str, Optimizer, Tensor]]:
    """Each parameter that an optimizer trains, with the prefix of its state's keys."""
    names = {param: name for name, param in model.named_parameters()}
    for number, optimizer in enumerate(optimizers):
        for param in (param for group in optimizer.param_groups for param in group["params"]):
            if param not in names:
                raise ValueError(f"optimizer {number} has a parameter that is not in the model")
            yield f"optimizer.{number}.{names[param]}", optimizer, param


def _room_for_states(
    model: nn.Module, optimizers: list[Optimizer], metadata: Metadata
) -> dict[str, tuple[Optimizer, Tensor, dict[str, Any]]]:
    """Tensors to read optimizer state into. Those that the optimizer already has are reused."""
    states: dict[str, tuple[Optimizer, Tensor, dict[str, Any]]] = {
        prefix: (optimizer, param, {}) for prefix, optimizer, param in _trained(model, optimizers)
    }
    for key, stored in metadata.state_dict_metadata.items():
        prefix, _, name = key.rpartition(".")
        if prefix not in states:
            continue
        _, param, state = states[prefix]
        state[name] = None
        if isinstance(stored, TensorStorageMetadata):
            shape, shard = tuple(stored.size), shard_of(param)
            if isinstance(shard, RowsOfTable) and shape[:1] == (shard.table_rows,):
                shape = (len(param), *shape[1:])
            device = param.device if shape else "cpu"
            state[name] = torch.empty(shape, dtype=stored.properties.dtype, device=device)
            if param.is_cpu:
                ops.advise_huge_pages(state[name])
    return states
