"""The numbered folders of a checkpoint directory, and which of them a save may remove.

A folder is complete once it has its metadata, which is the last file to come and the first to go.
Its receipt is the first to come and the last to go. That names the place where the folder was made,
so a folder that the user copied, moved or renamed is the user's.
"""

import contextlib
import hashlib
import itertools
import json
import os
import re
import uuid
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from bagjit.distributed._checksums import MANIFEST

METADATA = ".metadata"
RECEIPT = ".bagjit-receipt"
_RECEIPT_VERSION = 1
_NAME = re.compile(r"checkpoint-(\d{8,})")
_WRITTEN = re.compile(rf"__\d+_0\.distcp|{re.escape(METADATA)}\.tmp|{re.escape(MANIFEST)}")


def numbered_folders(root: Path) -> dict[int, Path]:
    matches = map(_NAME.fullmatch, os.listdir(root) if root.is_dir() else ())
    return {int(match[1]): root / match[0] for match in matches if match}


def is_complete(folder: Path) -> bool:
    return (folder / METADATA).is_file()


def last_complete(root: Path) -> Path:
    newest_first = [folder for _, folder in sorted(numbered_folders(root).items(), reverse=True)]
    for folder in [*newest_first, root]:
        if is_complete(folder):
            return folder
    raise FileNotFoundError(f"{root} holds no complete checkpoint")


def next_folder(root: Path) -> Path:
    """A free name that `last_complete` will prefer to all that are there."""
    taken = numbered_folders(root)
    last = max((n for n, each in taken.items() if is_own(each) or is_complete(each)), default=0)
    return root / f"checkpoint-{next(n for n in itertools.count(last + 1) if n not in taken):08}"


@contextlib.contextmanager
def new_directories(path: Path) -> Iterator[None]:
    """Makes those that are missing, and takes them back if the block fails."""
    missing = [each for each in (path, *path.parents) if not os.path.lexists(each)]
    try:
        path.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        for each in missing:
            with contextlib.suppress(OSError):
                each.rmdir()
        raise


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[None]:
    """Makes it with its receipt, and removes it if the block fails."""
    receipt = {"version": _RECEIPT_VERSION, "place": _place_of(folder), "save": uuid.uuid4().hex}
    folder.mkdir()
    try:
        (folder / RECEIPT).write_text(json.dumps(receipt))
        flush(folder / RECEIPT)
        yield
    except BaseException:
        remove([folder])
        raise


def receipt_of(folder: Path) -> dict[str, object]:
    """Empty if it has none that this release reads."""
    with contextlib.suppress(OSError, ValueError):
        receipt = json.loads((folder / RECEIPT).read_bytes())
        if isinstance(receipt, dict) and receipt.get("version") == _RECEIPT_VERSION:
            return receipt
    return {}


def is_own(folder: Path) -> bool:
    return not folder.is_symlink() and receipt_of(folder).get("place") == _place_of(folder)


def _place_of(folder: Path) -> str:
    """A hash, so that a checkpoint that is passed on does not tell where it came from."""
    return hashlib.sha256(os.fsencode(folder.parent.resolve() / folder.name)).hexdigest()


def remove(own_folders: Iterable[Path]) -> None:
    """Leaves what the user has added. A failure fails no save, or it would fail every later one."""
    for folder in own_folders:
        try:
            for name in METADATA, *filter(_WRITTEN.fullmatch, os.listdir(folder)), RECEIPT:
                (folder / name).unlink(missing_ok=True)
            if not os.listdir(folder):
                folder.rmdir()
        except OSError as error:
            warnings.warn(f"cannot remove {folder}: {error}", stacklevel=3)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
