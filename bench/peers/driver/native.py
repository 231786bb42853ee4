"""Runs the C++ suites in this process, with the Python peers joining every cell."""

import argparse
import ctypes
import json
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import guests
import installed
import torch
from saving import save_json
from timing import Stopwatch

Prepare = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
Run = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_int)
Output = ctypes.CFUNCTYPE(ctypes.c_void_p)
Source = Callable[[guests.Cell], Iterator[guests.Guest]]


class Callbacks(ctypes.Structure):
    """`Guests` in entry.hpp."""

    _fields_ = (("prepare", Prepare), ("run", Run), ("output", Output))


class Host:
    def __init__(self, sources: list[Source]) -> None:
        self.sources = sources

    def prepare(self, text: bytes) -> int | None:
        try:
            fields = json.loads(text)
            torch.set_num_threads(fields["threads"])
            self.cell = guests.Cell(fields)
            self.guests = [guest for source in self.sources for guest in source(self.cell)]
        except Exception:
            traceback.print_exc()
            return None
        names = [{"peer": guest.peer, "setting": guest.setting} for guest in self.guests]
        self.answer = ctypes.create_string_buffer(json.dumps(names).encode())
        return ctypes.addressof(self.answer)

    def run(self, position: int) -> float:
        guest = self.guests[position]
        os.environ.update(guest.environment)
        call, batches = guest.call, self.cell.batches
        self.result = None  # its memory is then reused, as the C++ rivals reuse theirs
        try:
            watch = Stopwatch()
            for indices, offsets in batches:
                self.result = call(indices, offsets)
            return watch.seconds()
        except BaseException:  # Ctrl-C too, which ctypes would swallow
            traceback.print_exc()
            return -1

    def output(self) -> int:
        return self.result.data_ptr()


def usable_sources() -> list[Source]:
    installed.load("torch")
    sources = [guests.pytorch]
    if installed.load("fbgemm_gpu"):
        sources.append(guests.table_batched)
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        installed.skipped.append("zentorch on AVX2: no known setting limits it to AVX2")
    elif installed.load("zentorch"):
        sources.append(guests.zentorch)
    return sources


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--library", required=True)
    parser.add_argument("--json", type=Path, required=True)
    options, others = parser.parse_known_args()

    host = Host(usable_sources())
    callbacks = Callbacks(Prepare(host.prepare), Run(host.run), Output(host.output))
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        measured = Path(folder, "measured.json")
        words = [os.fsencode(word) for word in ("bagjit-peers", "--json", measured, *others)]
        status = ctypes.CDLL(options.library).bagjit_peers_main(
            len(words), (ctypes.c_char_p * len(words))(*words), ctypes.byref(callbacks)
        )
        if status == 0:
            results = json.loads(measured.read_text())
            results["versions"] = installed.versions
            results["skipped"] += installed.skipped
            save_json(options.json, results)
    return status


sys.exit(main())
