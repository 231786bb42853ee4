"""The timer of every benchmark that starts from Python. It interleaves as timing.cpp does."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

Batch = TypeVar("Batch")

RECHECK_BELOW = 1.25  # as in timing.hpp


class Stopwatch:
    def __init__(self) -> None:
        self._start = time.perf_counter()

    def seconds(self) -> float:
        return time.perf_counter() - self._start


def cpu_seconds(work: Callable[[], object]) -> float:
    """The time that this process spends on a processor, which other programs hardly change."""
    start = time.process_time()
    work()
    return time.process_time() - start


def interleave(
    rivals: Mapping[str, Callable[[Batch], object]],
    draw: Callable[[], Batch],
    rounds: float,
    seconds: float = 0,
) -> dict[str, list[float]]:
    """Each rival's seconds in each round, for at least `rounds` and `seconds`.

    Every round has a new order, and every call a fresh batch.
    """
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    shuffler = random.Random(0)
    done, total = 0, Stopwatch()
    while done < max(3, int(rounds)) or total.seconds() < seconds:
        for name in shuffler.sample(list(rivals), len(rivals)):
            batch = draw()
            watch = Stopwatch()
            rivals[name](batch)
            samples[name].append(watch.seconds())
        done += 1
    return samples


def ratio(top: list[float], bottom: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(top, bottom, strict=True))
