"""Refuses the tools of TorchRec that would rebuild a table without its ids, or miscall it."""

import inspect
import sys
from itertools import islice
from traceback import walk_stack

import torch
from torch.nn import Module

from bagjit._pytorch._instances import instances_of
from bagjit._pytorch._torch_private import constant_when_compiled

# Each builds its own tables from a collection's configs and `state_dict`, and from nothing else.
_REBUILDERS = frozenset(
    (
        "torchrec.quant.embedding_modules",
        "torchrec.distributed.embedding",
        "torchrec.distributed.embeddingbag",
    )
)
_COLLECTIONS = "torchrec.modules.embedding_modules"
_MOST_FRAMES = 8  # between a collection's forward and its table's, with hooks and a subclass


def refuse_rebuilding(prefix: str) -> None:
    """Call it while a state is saved, which is all that these tools ask of a member.

    Every caller counts, since a subclass or a wrapper may stand between the tool and the table.
    """
    for frame, _ in walk_stack(inspect.currentframe()):
        if (caller := frame.f_globals.get("__name__")) in _REBUILDERS:
            raise NotImplementedError(
                f"{prefix.rstrip('.')} is keyed by raw ids, which {caller} would take for rows: "
                "use bagjit.quantize or bagjit.distributed.shard"
            )


def refuse_last_offset(table: Module) -> None:
    """For a table that would take the last of TorchRec's B + 1 offsets for one more bag."""
    if not _has_torchrec():
        return
    is_compiling = torch.compiler.is_compiling()
    if _is_in_any_collection(id(table)) if is_compiling else _is_called_by_collection(table):
        raise NotImplementedError(
            "a dynamic table in TorchRec's EmbeddingBagCollection gets B + 1 offsets: build it "
            "with include_last_offset=True"
        )


@constant_when_compiled
def _has_torchrec() -> bool:
    return _COLLECTIONS in sys.modules


def _is_called_by_collection(table: Module) -> bool:
    names = vars(sys.modules[_COLLECTIONS])
    for frame, _ in islice(walk_stack(inspect.currentframe()), 1, 1 + _MOST_FRAMES):
        if frame.f_globals is names:
            return _holds(frame.f_locals.get("self"), id(table))
    return False


@constant_when_compiled
def _is_in_any_collection(table_id: int) -> bool:
    """A compiler has no frames to show, and time for a search."""
    cls = sys.modules[_COLLECTIONS].EmbeddingBagCollection
    return any(_holds(each, table_id) for each in instances_of(cls))


def _holds(collection: object, table_id: int) -> bool:
    return table_id in map(id, getattr(collection, "embedding_bags", {}).values())
