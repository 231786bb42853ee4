"""Refuses the tools of TorchRec that would rebuild a table without its ids."""

import inspect

# Each builds its own tables from a collection's configs and `state_dict`, and from nothing else.
_REBUILDERS = frozenset(
    (
        "torchrec.quant.embedding_modules",
        "torchrec.distributed.embedding",
        "torchrec.distributed.embeddingbag",
    )
)


def refuse_rebuilding(prefix: str) -> None:
    """Call it while a state is saved, which is all that these tools ask of a member.

    Every caller counts, since a subclass or a wrapper may stand between the tool and the table.
    """
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_globals.get("__name__", "")
        if caller in _REBUILDERS:
            raise NotImplementedError(
                f"{prefix.rstrip('.')} is keyed by raw ids, which {caller} would take for rows: "
                "use bagjit.quantize or bagjit.distributed.shard"
            )
        frame = frame.f_back
