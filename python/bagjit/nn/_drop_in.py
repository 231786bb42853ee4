"""PyTorch's modules with our `forward`. They need no state, so `convert` can switch a class.

TorchScript compiles only the branch that it takes, which is PyTorch's.
"""

import functools
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.jit import is_scripting
from torch.nn import functional as pytorch

from bagjit import functional
from bagjit._extension._ops import ops
from bagjit._operations._siblings import look_up
from bagjit._pytorch import _captured
from bagjit.nn._plain import known_forwards
from bagjit.nn._scores import dot_of_plain
from bagjit.nn._table_names import call_for

_Class = TypeVar("_Class")


def _drop_in(cls: _Class) -> _Class:
    """Marks the modules that the class builds, so `revert` can tell them from converted ones.

    Either kind prints as ours.
    """
    ours: Any = cls

    @functools.wraps(ours.__init__)  # tools such as `skip_init` read its signature
    def build(self: Any, *args: Any, **kwargs: Any) -> None:
        super(ours, self).__init__(*args, **kwargs)
        self._built_as_ours = True

    def describe(self: torch.nn.Module) -> str:
        return str(super(ours, self).__repr__()).replace("(", "[bagjit](", 1)

    ours.__init__, ours.__repr__ = build, describe
    known_forwards.add(ours.forward)
    return cls


def was_built_as_ours(module: torch.nn.Module) -> bool:
    return "_built_as_ours" in vars(module)


def _prefer_huge_pages(weight: Tensor) -> None:
    if type(weight) is torch.nn.Parameter and weight.is_cpu:
        ops.advise_huge_pages(weight.detach())


@_drop_in
class EmbeddingBag(torch.nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag`, with the same arguments, on generated kernels."""

    def reset_parameters(self) -> None:
        _prefer_huge_pages(self.weight)
        super().reset_parameters()

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        if not is_scripting():
            output = (
                None
                if is_dynamo_compiling()
                else look_up(self, True, input, offsets, per_sample_weights)
            )
            if output is not None:
                return output
        arguments = (
            input,
            self.weight,
            offsets,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.mode,
            self.sparse,
            per_sample_weights,
            self.include_last_offset,
            self.padding_idx,
        )
        if is_scripting():
            return _captured.embedding_bag(*arguments)
        return call_for(self, functional.embedding_bag, *arguments)

    def dot(self, input: Tensor | None, query: Tensor, offsets: Tensor | None = None) -> Tensor:
        """`bagjit.functional.embedding_dot` with this table's rows and settings. It runs no hooks.

        Args:
            input: [..., K] indices, flat ones with `offsets`, or None for every row.
            query: [..., D], or [B, D] for B bags. The scores have its type.
            offsets: Where each query's indices start, if `input` is flat.
        """
        return call_for(self, dot_of_plain, self, input, query, offsets)


@_drop_in
class Embedding(torch.nn.Embedding):
    """`torch.nn.Embedding`, with the same arguments, on generated kernels."""

    def reset_parameters(self) -> None:
        _prefer_huge_pages(self.weight)
        super().reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        if not is_scripting():
            output = None if is_dynamo_compiling() else look_up(self, False, input, None, None)
            if output is not None:
                return output
        arguments = (
            input,
            self.weight,
            self.padding_idx,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.sparse,
        )
        if is_scripting():
            return pytorch.embedding(*arguments)
        return call_for(self, functional.embedding, *arguments)

    def dot(self, input: Tensor | None, query: Tensor, offsets: Tensor | None = None) -> Tensor:
        """`bagjit.functional.embedding_dot` with this table's rows and settings. It runs no hooks.

        Args:
            input: [..., K] indices, flat ones with `offsets`, or None for every row.
            query: [..., D], or [B, D] for B bags. The scores have its type.
            offsets: Where each query's indices start, if `input` is flat.
        """
        return call_for(self, dot_of_plain, self, input, query, offsets)


@_drop_in
class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm`, with the same arguments, on generated kernels."""

    def forward(self, input: Tensor) -> Tensor:
        arguments = input, self.normalized_shape, self.weight, self.bias, self.eps
        if is_scripting():
            return pytorch.layer_norm(*arguments)
        return functional.layer_norm(*arguments)


@_drop_in
class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm`, with the same arguments, on generated kernels."""

    def forward(self, x: Tensor) -> Tensor:
        arguments = x, self.normalized_shape, self.weight, self.eps
        if is_scripting():
            return pytorch.rms_norm(*arguments)
        return functional.rms_norm(*arguments)
