"""Interleaved timing, as in timing.cpp, for calls that start from Python."""

import random
import statistics
import time
from collections.abc import Callable
from typing import TypeVar

Batch = TypeVar("Batch")


def interleave(
    rivals: dict[str, Callable[[Batch], object]], draw: Callable[[], Batch], rounds: float
) -> dict[str, list[float]]:
    """Each rival's seconds in each round. Every call gets a fresh batch."""
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    shuffler = random.Random(0)
    for _ in range(max(3, int(rounds))):
        for name in shuffler.sample(list(rivals), len(rivals)):
            batch = draw()
            start = time.perf_counter()
            rivals[name](batch)
            samples[name].append(time.perf_counter() - start)
    return samples


def ratio(top: list[float], bottom: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(top, bottom, strict=True))
