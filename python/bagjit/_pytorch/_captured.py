"""PyTorch's `embedding_bag` for TorchScript, fx and ONNX, mended where it pools other rows."""

import torch
from torch import Tensor
from torch.nn import functional as pytorch

from bagjit._pytorch._torch_private import constant_when_compiled, tell_compiler


@constant_when_compiled
def in_onnx_export() -> bool:
    """Called and not traced: the exporter falls back on the compiler, which traces it as false."""
    return torch.onnx.is_in_onnx_export()


def is_capturing(input: object) -> bool:
    if isinstance(input, torch.fx.Proxy) or torch.jit.is_tracing():
        return True
    return torch.compiler.is_compiling() and in_onnx_export()  # the last is slow to ask


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None,
    max_norm: float | None,
    norm_type: float,
    scale_grad_by_freq: bool,
    mode: str,
    sparse: bool,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None,
) -> Tensor:
    if include_last_offset:
        kept = _up_to_last_offset(input, offsets, per_sample_weights)
        input, per_sample_weights = kept[0], kept[1]
    output = pytorch.embedding_bag(
        input,
        weight,
        offsets,
        max_norm,
        norm_type,
        scale_grad_by_freq,
        mode,
        sparse,
        per_sample_weights,
        include_last_offset,
        padding_idx,
    )
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a branch of its own)
        if mode != "sum" and offsets is not None and in_onnx_export():
            # ONNX gives an empty bag a max of -inf, and leaves its mean undefined.
            ends = offsets[1:]
            if not include_last_offset:
                ends = torch.cat([ends, torch.ones_like(input).sum(0, keepdim=True).to(ends.dtype)])
            starts = offsets[:-1] if include_last_offset else offsets
            output = output.masked_fill((ends == starts)[:, None], 0)
    return output


@torch.fx.wrap  # one node of an fx graph, so that its branches see each call's arguments
def _up_to_last_offset(
    input: Tensor, offsets: Tensor | None, weights: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """PyTorch counts some of the lookups past the last offset into the last bag."""
    if offsets is None:
        return input, weights
    input = input[: offsets[-1]]
    if weights is not None:
        weights = weights[: offsets[-1]]
        if not torch.jit.is_scripting():  # noqa: SIM102
            if torch.compiler.is_compiling():  # each slice gets a symbol of its own
                tell_compiler(weights.shape[0] == input.shape[0])
    return input, weights
