"""The sizes and checksums of a checkpoint's files, taken while they are written."""

import dataclasses
import io
import json
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

MANIFEST = "checksums.json"
# A rank checks only the blocks that it will read, so more ranks do not mean more reading.
BLOCK_BYTES = 1 << 20


class Extent(NamedTuple):
    """Where one stored tensor or object lies."""

    file: str
    offset: int
    length: int


@dataclasses.dataclass
class FileSums:
    size: int = 0
    crc32: list[int] = dataclasses.field(default_factory=list)  # of each block

    def extend(self, data: Any) -> None:
        rest = memoryview(data).cast("B")
        while rest:
            used = self.size % BLOCK_BYTES
            piece, rest = rest[: BLOCK_BYTES - used], rest[BLOCK_BYTES - used :]
            self.crc32.append(zlib.crc32(piece, self.crc32.pop() if used else 0))
            self.size += len(piece)


def manifest_text(version: int, files: dict[str, Any]) -> str:
    return json.dumps({"version": version, "block_bytes": BLOCK_BYTES, "files": files})


def check_sizes(folder: Path, sizes: dict[str, int]) -> None:
    for name, size in sizes.items():
        if (found := (folder / name).stat().st_size) != size:
            raise ValueError(f"{name} is damaged: it has {found} bytes, and {size} were saved")


def check_blocks(folder: Path, manifest: dict[str, Any], extents: Iterable[Extent]) -> None:
    block_bytes = manifest["block_bytes"]
    wanted: dict[str, set[int]] = {}
    for name, offset, length in extents:
        blocks = range(offset // block_bytes, -(-(offset + length) // block_bytes))
        wanted.setdefault(name, set()).update(blocks)
    for name, numbers in wanted.items():
        with (folder / name).open("rb") as file:
            for number in sorted(numbers):
                start = file.seek(number * block_bytes)
                if zlib.crc32(file.read(block_bytes)) != manifest["files"][name]["crc32"][number]:
                    raise ValueError(
                        f"{name} is damaged: bytes {start} to {file.tell()} fail their checksum"
                    )


def check_archives(folder: Path, extents: Iterable[Extent]) -> None:
    """For version 1, which has no manifest. Each extent is a zip archive from torch.save."""
    for name, offset, length in extents:
        with (folder / name).open("rb") as file:
            file.seek(offset)
            data = file.read(length)
        try:
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                for member in archive.infolist():
                    if member.CRC:  # 0 if torch.save was told to compute none
                        archive.read(member)
        except zipfile.BadZipFile as error:
            raise ValueError(
                f"{name} is damaged: bytes {offset} to {offset + length} fail their checksum"
            ) from error
