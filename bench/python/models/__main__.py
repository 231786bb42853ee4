"""Times whole models beside plain PyTorch: their embedding part, and the whole step.

Rows:
  convert        bagjit.convert alone, in inference and with torch.optim
  optim          convert, and bagjit.optim for the tables
  compile        the first under torch.compile, against PyTorch's faster of eager and compiled
  compile-optim  the second under torch.compile, against the same; only if asked for
  collection     EmbeddingBagCollection, in inference
  int8           a collection of 26 int8 tables, against fbgemm-gpu-cpu's table-batched inference
  embedding      one Embedding on 20 indices, in inference

The rivals of a cell take turns, and a ratio is the median over the rounds. The run stops if a
rival's outputs, losses or tables differ from PyTorch's by more than rounding.
"""

# ruff: noqa: E402
import argparse
import ctypes
import functools
import gc
import itertools
import random
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

# Otherwise fbgemm-gpu-cpu binds to an empty copy of cpuinfo in conda-forge's PyTorch.
ctypes.CDLL(Path(find_spec("torch").origin).parent / "lib/libc10.so", ctypes.RTLD_GLOBAL)
sys.path += [str(Path(__file__).parents[2] / folder) for folder in ("common", "peers/driver")]
import calls
import installed
import report
import torch
from networks import MODELS
from report import Cell, Result, Timing
from rivals import Rival, Way, require_agreement
from saving import save_json
from timing import Stopwatch, interleave, ratio

import bagjit

INFERENCE, TRAINING = MODES = "inference", "training"
SAMPLE_SECONDS = 0.003  # a short call is repeated to fill this


class Row(NamedTuple):
    way: Way
    modes: tuple[str, ...]


ROWS = {
    "convert": Row(Way(converted=True), MODES),
    "optim": Row(Way(converted=True, fused=True), (TRAINING,)),
    "compile": Row(Way(converted=True, compiled=True), MODES),
    "compile-optim": Row(Way(converted=True, fused=True, compiled=True), (TRAINING,)),
    "collection": Row(Way(collected=True), (INFERENCE,)),
}
ALL_ROWS = *ROWS, "int8", "embedding"


def race(
    rivals: Mapping[str, Callable[[Any], object]], batches: Sequence[Any], seconds: float
) -> dict[str, list[float]]:
    """Each rival's seconds for one call, in each round."""

    def repeat(rival: Callable[[Any], object], chosen: Sequence[Any]) -> None:
        for batch in chosen:
            rival(batch)

    def time_once(rival: Callable[[Any], object]) -> float:
        watch = Stopwatch()
        rival(batches[0])
        return watch.seconds()

    slowest = max(min(time_once(rival) for _ in range(2)) for rival in rivals.values())
    count = max(1, int(SAMPLE_SECONDS / slowest))
    repeated = {name: functools.partial(repeat, rival) for name, rival in rivals.items()}
    with torch.compiler.set_stance("fail_on_recompile"):
        samples = interleave(repeated, lambda: random.choices(batches, k=count), 7, seconds)
    return {name: [each / count for each in own] for name, own in samples.items()}


def timing_of(samples: Mapping[str, list[float]], ours: str, peers: Sequence[str]) -> Timing:
    peer = min(peers, key=lambda name: statistics.median(samples[name]))
    microseconds = (1e6 * statistics.median(samples[name]) for name in (peer, ours))
    return Timing(peer, *microseconds, ratio(samples[peer], samples[ours]))


def draw_batches(draw: Callable[[], Any], size: int) -> list[Any]:
    return [draw() for _ in range(min(max(8192 // size, 16), 256))]


def model_cells(name: str, mode: str, size: int, options: argparse.Namespace) -> Iterator[Result]:
    model = MODELS[name]
    ours = {r: row.way for r, row in ROWS.items() if r in options.rows and mode in row.modes}
    if not ours or (model.only_trains and mode == INFERENCE):
        return
    peers = {"PyTorch": Way()}
    if model.is_penalized:  # the sum is dense either way, and either may be the faster
        peers["PyTorch, dense"] = Way(sparse=False)
    if any(way.compiled for way in ours.values()):
        peers["compiled"] = Way(compiled=True, sparse=False)  # Inductor fails on sparse gradients

    torch.compiler.reset()
    gc.collect()
    torch.manual_seed(0)
    network = model.build().train(mode == TRAINING)
    batches = draw_batches(lambda: model.draw(size), size)
    rivals = {n: Rival(model, network, way, batches[0]) for n, way in (peers | ours).items()}
    with torch.inference_mode(mode == INFERENCE):
        require_agreement(rivals, batches[0])
        races = [
            race({n: getattr(rival, what) for n, rival in rivals.items()}, batches, options.seconds)
            for what in ("part", "whole")
        ]
    for row, way in ours.items():
        against = [n for n, peer in peers.items() if way.compiled or not peer.compiled]
        cell = Cell(row, name, mode, size, torch.get_num_threads())
        yield Result(cell, *(timing_of(samples, row, against) for samples in races))


def call_cell(cell: Cell, peer: str, contest: calls.Contest, seconds: float) -> Result:
    batches = draw_batches(contest.draw, cell.batch)
    with torch.inference_mode():
        ours, theirs = contest.ours(batches[0]), contest.theirs(batches[0])
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-3)
        samples = race({"bagjit": contest.ours, peer: contest.theirs}, batches, seconds)
    return Result(cell, timing_of(samples, "bagjit", [peer]))


def all_cells(options: argparse.Namespace) -> Iterator[Result]:
    has_int8 = "int8" in options.rows and installed.load("fbgemm_gpu")
    for threads in options.threads:
        torch.set_num_threads(threads)
        sizes = options.batches or (1, 128, 2048)
        for name, mode, size in itertools.product(options.models, options.modes, sizes):
            yield from model_cells(name, mode, size, options)
        if has_int8:
            installed.require_vector_fbgemm()
            for shape, size in itertools.product(
                calls.INT8_SHAPES, options.batches or (1, 16, 256)
            ):
                cell = Cell("int8", shape, INFERENCE, size, threads)
                yield call_cell(cell, "fbgemm-gpu-cpu", calls.int8(shape, size), options.seconds)
        if "embedding" in options.rows:
            cell = Cell("embedding", "one-table", INFERENCE, 20, threads)
            yield call_cell(cell, "PyTorch", calls.embedding(cell.batch), options.seconds)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python bench/python/models",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    usual_rows = [row for row in ALL_ROWS if row != "compile-optim"]
    parser.add_argument("--rows", nargs="+", choices=ALL_ROWS, default=usual_rows, metavar="ROW")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--batches", nargs="+", type=int, help="1 128 2048; for int8, 1 16 256")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--seconds", type=float, default=0.4, help="the least for each timing")
    parser.add_argument("--effort", type=float, default=1, help="scale those seconds")
    parser.add_argument("--json", type=Path, help="a file for every cell and the summary")
    options = parser.parse_args()
    options.seconds *= options.effort
    if min([*options.threads, *(options.batches or ())]) < 1:
        parser.error("--batches and --threads must be at least 1")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: {options.json.parent} is not a directory")
    return options


def main() -> None:
    options = parse_options()
    torch.sparse.check_sparse_tensor_invariants.disable()
    installed.load("torch")
    print(f"bagjit {bagjit.__version__}, PyTorch {torch.__version__}\n{report.HEADING}")
    results = []
    for result in all_cells(options):
        print(result, flush=True)
        results.append(result)
    for reason in installed.skipped:
        print(f"Left out: {reason}")
    if not results:
        sys.exit("these flags choose no cell")
    summaries = report.summaries(results)
    report.print_summaries(summaries)
    if options.json:
        versions = {"bagjit": bagjit.__version__} | installed.versions
        cells = [result.as_json() for result in results]
        contents = {"versions": versions, "skipped": installed.skipped, "cells": cells}
        save_json(options.json, contents | {"summary": summaries})


main()
