"""The numbered folders of a checkpoint directory.

A folder is complete once it has its metadata, which is the last file to come and the first to go.
"""

import os
import re
import shutil
import warnings
from collections.abc import Iterable
from pathlib import Path

METADATA = ".metadata"
_NAME = re.compile(r"checkpoint-(\d{8,})")


def folder_name(number: int) -> str:
    return f"checkpoint-{number:08}"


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


def remove(folders: Iterable[Path]) -> None:
    """A folder that cannot be removed fails no save, or it would fail every later one too."""
    for folder in folders:
        try:
            if folder.is_symlink():
                folder.unlink()
            elif folder.exists():
                (folder / METADATA).unlink(missing_ok=True)
                shutil.rmtree(folder)
        except OSError as error:
            warnings.warn(f"cannot remove {folder}: {error}", stacklevel=3)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
