"""A table of 8, 4 or 2 bits a value, for inference."""

from typing import Any

import torch
from torch import Tensor
from torch.nested._internal.nested_tensor import NestedTensor

from bagjit._arguments import check_sample_weights, form_of, padding_of, pooling_of, unnest
from bagjit._forward import pool
from bagjit._lookups import NO_PADDING, Feature, Lookups
from bagjit._ops import ops

# The values of bagjit::Format.
FORMATS = {"int8": 4, "int4": 5, "int2": 6, "int8_tbe": 7, "int4_tbe": 8, "int2_tbe": 9}
# By name, since PyTorch means to remove these types.
_PYTORCH_FORMATS = {"torch.quint8": "int8", "torch.quint4x2": "int4"}
_STATE_VERSION = 1


def _code_of(format: str) -> int:
    if format not in FORMATS:
        raise ValueError(f"format = {format!r}: must be one of {', '.join(FORMATS)}")
    return FORMATS[format]


class QuantizedEmbeddingBag(torch.nn.Module):
    """An EmbeddingBag whose `weight` is a uint8 buffer of packed rows.

    `row_map` is for a pruned table: the stored row of each original row, or -1 for a row of zeros.
    """

    weight: Tensor
    row_map: Tensor | None
    layout: Tensor

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        format: str = "int8",
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        output_dtype: torch.dtype = torch.float32,
        row_map: Tensor | None = None,
        _weight: Tensor | None = None,
    ) -> None:
        super().__init__()
        row_bytes = ops.row_bytes(_code_of(format), embedding_dim)
        if _weight is None:
            _weight = torch.zeros(num_embeddings, row_bytes, dtype=torch.uint8)
        pooling_of(mode)
        padding = padding_of(padding_idx, num_embeddings if row_map is None else len(row_map))
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        self.format = format
        self.mode = mode
        self.include_last_offset = include_last_offset
        self.padding_idx = None if padding == NO_PADDING else padding
        self.output_dtype = output_dtype
        self.register_buffer("weight", _weight)
        self.register_buffer("row_map", row_map)
        # The bytes alone do not tell their format. A tensor, so that safetensors can save it.
        self.register_buffer("layout", torch.tensor(self._layout()))

    @classmethod
    def from_float(
        cls, module: torch.nn.EmbeddingBag, format: str = "int8", **options: Any
    ) -> "QuantizedEmbeddingBag":
        """Quantizes a module's table, and keeps its mode, padding, offsets and output type."""
        weight = module.weight.detach()
        if weight.dtype == torch.float64:
            weight = weight.float()
        if module.max_norm is not None:
            weight = weight.renorm(module.norm_type, 0, module.max_norm)
        names = "mode", "include_last_offset", "padding_idx"
        kept = {name: getattr(module, name) for name in names}
        options = kept | {"output_dtype": module.weight.dtype} | options
        return cls.from_packed(ops.quantize(weight, _code_of(format)), format, **options)

    @classmethod
    def from_packed(
        cls, weight: Tensor, format: str = "int8", embedding_dim: int | None = None, **options: Any
    ) -> "QuantizedEmbeddingBag":
        """Uses packed rows with no copy, such as those of PyTorch's `embedding_bag_byte_prepack`.

        Give `embedding_dim` if the rows end in padding.
        """
        if weight.dtype != torch.uint8 or weight.ndim != 2:
            raise ValueError(
                f"weight is a {weight.ndim}-D tensor of {weight.dtype}: must be 2-D and uint8"
            )
        code = _code_of(format)
        code_bytes = weight.shape[1] - ops.row_bytes(code, 0)
        room = max(code_bytes, 0) * 8 // int(format[len("int")])
        width = room if embedding_dim is None else embedding_dim
        if weight.shape[1] < ops.row_bytes(code, width):
            raise ValueError(
                f"weight has rows of {weight.shape[1]} bytes: "
                f"{format} needs {ops.row_bytes(code, width)} for a width of {width}"
            )
        return cls(len(weight), width, format, _weight=weight, **options)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The stored rows as floats."""
        table: Tensor = ops.dequantize(self.weight, FORMATS[self.format], self.embedding_dim, dtype)
        return table

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        include_last_offset = self.include_last_offset
        if type(input) is NestedTensor:
            input, offsets, per_sample_weights = unnest(input, per_sample_weights)
            include_last_offset = True
        form = form_of(input, offsets, include_last_offset)
        pooling = pooling_of(self.mode)
        if per_sample_weights is not None:
            check_sample_weights(per_sample_weights, input, pooling)
        padding = NO_PADDING if self.padding_idx is None else self.padding_idx
        feature = Feature(0, pooling, padding, self.embedding_dim)
        output, _ = pool(
            [self.weight],
            Lookups(input, offsets, per_sample_weights, form, (feature,)),
            self.output_dtype,
            keep_winners=False,
            packing=[FORMATS[self.format], self.embedding_dim],
            row_maps=[self.row_map],
        )
        return output

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {self.format!r}, mode={self.mode!r}"

    def _layout(self) -> list[int]:
        return [_STATE_VERSION, FORMATS[self.format], self.embedding_dim]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Also takes the state of `torch.ao.nn.quantized.EmbeddingBag`."""
        require_layout(state, prefix, self._layout())
        theirs = prefix + "_packed_params._packed_weight"
        if theirs in state and _PYTORCH_FORMATS.get(str(state[theirs].dtype)) == self.format:
            del state[prefix + "_packed_params.dtype"]
            state[prefix + "weight"] = _pack_like_pytorch(state.pop(theirs))
        super()._load_from_state_dict(state, prefix, *rest)


def require_layout(state: dict[str, Any], prefix: str, own: list[int]) -> None:
    """A state that names no layout, such as PyTorch's, is taken to have the module's own."""
    saved = state.setdefault(prefix + "layout", torch.tensor(own)).tolist()
    if saved != own:
        raise RuntimeError(
            f"{prefix}weight was saved as {_describe(*saved)}: must be {_describe(*own)}"
        )


def _describe(version: int, code: int, width: int) -> str:
    format = next((name for name in FORMATS if FORMATS[name] == code), f"format {code}")
    return f"{format} of width {width}, state version {version}"


def _pack_like_pytorch(quantized: Tensor) -> Tensor:
    """Their state holds the codes, the scales and the zero points apart."""
    scales = quantized.q_per_channel_scales().float()
    tail = torch.stack([scales, -scales * quantized.q_per_channel_zero_points().float()], dim=1)
    rows, row_bytes = quantized.shape
    if quantized.dtype == torch.quint4x2:
        tail, row_bytes = tail.half(), row_bytes // 2
    codes = quantized.int_repr().flatten()[: rows * row_bytes].view(rows, row_bytes)
    return torch.cat([codes, tail.view(torch.uint8)], dim=1)
