# Each function but `connect` gives None for a call that it leaves to the operators: see
# csrc/eager/calls.hpp.

from collections.abc import Callable, Iterable
from types import EllipsisType

import torch
from torch import Tensor

def connect(
    tensor_class: type,
    parameter_class: type,
    fp32: torch.dtype,
    bf16: torch.dtype,
    fp16: torch.dtype,
    fp64: torch.dtype,
    put: Callable[[Tensor], None],
    take: Callable[[], Tensor],
    direct: bool,
    /,
) -> None: ...
def lookup(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor | None,
    sample_weights: Tensor | None,
    mode: str | EllipsisType,  # `...` for no pooling
    include_last_offset: bool,
    padding_idx: int | None,
    sparse: bool,
    by_freq: bool,
    attach: Callable[..., Tensor],  # gives the output its gradient, if it needs one
    /,
) -> Tensor | None: ...
def lookup_packed(
    indices: Tensor,
    offsets: Tensor | None,
    sample_weights: Tensor | None,
    weight: Tensor,
    row_map: Tensor | None,
    format: str,
    width: int,
    mode: str,
    include_last_offset: bool,
    padding_idx: int | None,
    dtype: torch.dtype,
    /,
) -> Tensor | None: ...
def pool_collection(
    modules: Iterable[torch.nn.Module],
    features: tuple[int, ...],
    dtype: torch.dtype | None,
    skip_bad_indices: bool,
    indices: object,
    offsets: object,
    lengths: object,
    sample_weights: object,
    kind_of: Callable[[type], int],
    /,
) -> tuple[Tensor, int, tuple[Tensor, Tensor, Tensor | None] | None] | None:
    """The output and the skipped count. In training also flat indices, offsets and winners."""

def table_gradient(
    table: Tensor,
    grad_output: Tensor,
    indices: Tensor,
    bags: Tensor | None,
    sample_weights: Tensor | None,
    winners: Tensor | None,
    settings: int,
    sparse: bool,
    by_freq: bool,
    /,
) -> Tensor | None: ...
def pool_many(tensors: list[Tensor], plan: str, /) -> list[Tensor] | None: ...
def copy(tensor: Tensor, /) -> Tensor | None: ...
