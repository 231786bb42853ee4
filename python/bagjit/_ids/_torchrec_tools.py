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
    """Call it while a state is saved. A table cannot tell otherwise that a collection holds it."""
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_globals.get("__name__", "")
        if caller in _REBUILDERS:
            raise NotImplementedError(
                f"{prefix.rstrip('.')} is keyed by raw ids, which {caller} would take for rows: "
                "use bagjit.quantize or bagjit.distributed.shard"
            )
        if not caller.startswith(("bagjit.", "torch.nn.")):
            return
        frame = frame.f_back
