"""Puts one of bagjit's operators for ONNX Runtime into the graph of either exporter."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bagjit._pytorch._arguments import require_integers

Attribute = int | str | list[int]
_FORMS = "offsets", "starts", "lengths", "last_axis", "each"  # by Form


class Node:
    """Its attributes have a value for each feature, and name its inputs by position."""

    def __init__(self, operator: str, **attributes: Attribute) -> None:
        self._name, self._attributes = f"ai.bagjit::{operator}", attributes
        self._inputs: list[Tensor] = []
        self._columns: dict[str, list[Any]] = {}

    def add(self, **values: int | str | Tensor | None) -> None:
        """Gives these attributes their values for one more feature."""
        for name, value in values.items():
            if value is None:
                value = -1
            elif isinstance(value, Tensor):
                if not any(value is known for known in self._inputs):
                    self._inputs.append(value)
                value = next(at for at, known in enumerate(self._inputs) if known is value)
            self._columns.setdefault(name, []).append(value)

    def add_input(
        self,
        form: int,
        indices: Tensor,
        bags: Tensor | None,
        weights: Tensor | None,
        column: int | None = None,
    ) -> None:
        """In the form COLUMNS, each index is a bag."""
        weights = weights if weights is None or weights.dtype == torch.float32 else weights.float()
        self.add(
            form=_FORMS[form],
            indices=_wide(indices),
            bags=_wide(bags),
            weights=weights,
            column=column,
        )

    def output(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        attributes: dict[str, Any] = dict(self._attributes)
        for name, values in self._columns.items():
            if any(value != -1 for value in values):
                attributes[name] = " ".join(values) if isinstance(values[0], str) else values
        sums: Tensor
        if torch.jit.is_tracing():
            blank = torch.zeros(*shape, dtype=torch.float32)
            sums = _Traced.apply((self._name, attributes, shape[-1]), blank, *self._inputs)
        else:
            sums = torch.onnx.ops.symbolic(
                self._name, self._inputs, attributes, dtype=torch.float32, shape=shape, version=1
            )
        return sums.to(dtype)


def _wide(integers: Tensor | None) -> Tensor | None:
    if integers is None or integers.dtype in (torch.int32, torch.int64):
        return integers
    require_integers(integers)
    return integers.long()


_Call = tuple[str, dict[str, Attribute], int]  # the operator, its attributes and its width


class _Traced(torch.autograd.Function):
    """The tracer needs only the output's shape, which `blank` has."""

    @staticmethod
    def forward(ctx: object, call: _Call, blank: Tensor, *inputs: Tensor) -> Tensor:
        return blank.clone()

    @staticmethod
    def symbolic(graph: Any, call: _Call, blank: Any, *inputs: Any) -> Any:
        name, attributes, width = call
        typed = {f"{key}_{'s' if isinstance(v, str) else 'i'}": v for key, v in attributes.items()}
        sizes = [None] * (blank.type().dim() - 1) + [width]
        return graph.op(name, *inputs, **typed).setType(blank.type().with_sizes(sizes))
