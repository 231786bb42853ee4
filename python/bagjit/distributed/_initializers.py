"""Tells whether a function that fills a table may fill it one block of rows at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, redispatch_function

_ACROSS_ROWS = frozenset(("arange", "linspace", "eye", "linalg_qr"))


class _Watch(TorchFunctionMode):
    """Notes the real numbers that PyTorch's functions are given, and any that tells rows apart."""

    def __init__(self, block: Tensor) -> None:
        super().__init__()
        self._shape = block.shape
        self.numbers: set[str] = set()
        self.tells_rows_apart = False

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        self.numbers |= {repr(x) for x in (*args, *kwargs.values()) if isinstance(x, float)}
        if name in ("__getitem__", "__setitem__") and args[0].shape == self._shape:
            rows = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
            self.tells_rows_apart |= isinstance(rows, int | slice | list) and rows != slice(None)
        self.tells_rows_apart |= name in _ACROSS_ROWS
        if getattr(func, "__module__", None) != "torch.nn.init":
            return func(*args, **kwargs)
        with self:  # these compute their bounds from the shape
            return redispatch_function(func, types, args, kwargs)


def depends_on_rows(fill: Callable[[Tensor], object], rows: int, width: int) -> bool:
    """As Xavier's and an orthogonal one do. It is tried on two blocks of different heights."""
    watches: list[_Watch] = []
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        for height in rows, rows + 1:
            block = torch.empty(height, width, dtype=torch.float32, device="cpu")
            with _Watch(block) as watch:
                fill(block)
            watches.append(watch)
    return watches[0].numbers != watches[1].numbers or watches[0].tells_rows_apart
