"""Finds what PyTorch keeps no list of, such as optimizers."""

import gc
from collections.abc import Iterator
from itertools import chain, compress, starmap
from typing import Any, TypeVar

_Instance = TypeVar("_Instance")


def instances_of(cls: type[_Instance]) -> list[_Instance]:
    """A thread cannot finish a tuple while the list of all objects refers to it.

    So one call fills, searches and empties that list, with no Python and no other thread between.
    Even `id` would run Python, in a process with an audit hook.
    """
    objects: list[Any] = []
    stages: Iterator[Any] = chain(
        map(objects.extend, starmap(gc.get_objects, [()])),
        compress(objects, map(type.__subclasscheck__.__get__(cls), map(type, objects))),
        starmap(objects.clear, [()]),
    )
    return list(stages)[1:-1]  # without the two Nones
