"""A table of 8, 4 or 2 bits a value, for inference."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bagjit._extension import _native
from bagjit._extension._ops import library, ops
from bagjit._operations._forward import pool
from bagjit._operations._lookups import NO_PADDING, Feature, Lookups
from bagjit._pytorch._arguments import check_sample_weights, form_of, padding_of, pooling_of, unnest
from bagjit._pytorch._captured import in_onnx_export
from bagjit._pytorch._handback import can_run
from bagjit._pytorch._torch_private import NestedTensor, forward_pre_hooks
from bagjit.nn._plain import WEIGHT_HOOKS, copy_hooks, has_own_forward, known_forwards
from bagjit.nn._quantized_layout import (
    FORMATS,
    layout_of,
    require_layout,
    require_settings,
    saved_settings,
    settings_of,
)

__all__ = ["FORMATS", "QuantizedEmbeddingBag", "keeping_types", "require_layout"]

# By name, since PyTorch means to remove these types.
_PYTORCH_FORMATS = {"torch.quint8": "int8", "torch.quint4x2": "int4"}
_DEFAULTS = {
    "mode": "mean",
    "include_last_offset": False,
    "padding_idx": None,
    "output_dtype": torch.float32,
}


def _code_of(format: str) -> int:
    if format not in FORMATS:
        raise ValueError(f"format = {format!r}: must be one of {', '.join(FORMATS)}")
    return FORMATS[format]


class QuantizedEmbeddingBag(torch.nn.Module):
    """An EmbeddingBag whose `weight` is a uint8 buffer of packed rows.

    `row_map` is for a pruned table: the stored row of each original row, or -1 for a row of zeros.
    A setting that is not given comes from the state that is loaded, and until then is "mean", no
    last offset and no padding. An `output_dtype` that is not given is float32, and follows casts.
    """

    weight: Tensor
    row_map: Tensor | None
    layout: Tensor
    mode: str
    include_last_offset: bool
    padding_idx: int | None
    output_dtype: torch.dtype

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        format: str = "int8",
        *,
        mode: str | None = None,
        include_last_offset: bool | None = None,
        padding_idx: int | None = None,
        output_dtype: torch.dtype | None = None,
        row_map: Tensor | None = None,
        _weight: Tensor | None = None,
    ) -> None:
        super().__init__()
        row_bytes = ops.row_bytes(_code_of(format), embedding_dim)
        if _weight is None:
            _weight = torch.zeros(num_embeddings, row_bytes, dtype=torch.uint8)
        if padding_idx is not None:
            rows = num_embeddings if row_map is None else len(row_map)
            padding_idx = padding_of(padding_idx, rows)
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        self.format = format
        values = mode, include_last_offset, padding_idx, output_dtype
        given = {n: value for n, value in zip(_DEFAULTS, values, strict=True) if value is not None}
        vars(self).update(_DEFAULTS | given)
        self._given = tuple(given)  # the settings that no load or cast may change
        self.register_buffer("weight", _weight)
        self.register_buffer("row_map", row_map)
        # The bytes alone do not tell their format. A tensor, so that safetensors can save it.
        self.register_buffer("layout", torch.tensor(self._layout()))

    @classmethod
    def from_float(
        cls, module: torch.nn.EmbeddingBag, format: str = "int8", **options: Any
    ) -> "QuantizedEmbeddingBag":
        """Quantizes the table that the module's next call would use.

        The result has the module's mode, padding, offsets, output type and forward hooks.
        """
        _require_quantizable(module)
        for hook, _ in forward_pre_hooks(module):
            if isinstance(hook, WEIGHT_HOOKS):
                hook(module, ())
        weight = module.weight.detach()
        dtype = weight.dtype
        if dtype == torch.float64:
            weight = weight.float()
        if module.max_norm is not None:
            weight = weight.renorm(module.norm_type, 0, module.max_norm)
        names = "mode", "include_last_offset", "padding_idx"
        options = {name: getattr(module, name) for name in names} | options
        quantized = cls.from_packed(ops.quantize(weight, _code_of(format)), format, **options)
        quantized._take({"output_dtype": dtype})
        copy_hooks(module, quantized)
        return quantized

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
        arguments = (
            input,
            offsets,
            per_sample_weights,
            self.weight,
            self.row_map,
            self.format,
            self.embedding_dim,
            self.mode,
            self.include_last_offset,
            self.padding_idx,
            self.output_dtype,
        )
        if torch.jit.is_scripting():
            return torch.ops.bagjit.pool_packed(*arguments)  # type: ignore[no-any-return]
        return _pool_or_record(*arguments)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {self.format!r}, mode={self.mode!r}"

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _DEFAULTS and hasattr(self, "layout"):
            self._given = (*(given for given in self._given if given != name), name)
            self._write_layout()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_given" not in state:  # pickled by 0.1.0
            self._given = tuple(name for name in _DEFAULTS if state[name] != _DEFAULTS[name])
            self._write_layout()

    def _take(self, settings: dict[str, Any]) -> None:
        """Changes those of the settings that the user has not given."""
        vars(self).update({name: settings[name] for name in settings if name not in self._given})

    def _layout(self) -> list[int]:
        padding = _padding_in(self.padding_idx, self.weight, self.row_map)
        settings = pooling_of(self.mode), self.include_last_offset, padding
        return layout_of(self.format, self.embedding_dim, *settings)

    def _write_layout(self) -> None:
        self.layout = torch.tensor(self._layout(), device=self.layout.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """A cast sets the output's type, and never reaches the buffers, as `type` would."""
        dtype = fn(torch.empty(0, dtype=self.output_dtype, device=self.weight.device)).dtype
        if dtype.is_floating_point:
            self._take({"output_dtype": dtype})
        own = self.weight, self.row_map, self.layout
        super()._apply(keeping_types(fn, own), recurse)
        if self.layout is not own[-1]:  # `to_empty` keeps no values
            self._write_layout()
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Also takes the state of `torch.ao.nn.quantized.EmbeddingBag`."""
        own = self._layout()
        self._write_layout()  # a loader that reads in place has overwritten it
        saved = saved_settings(state, prefix, own)
        given = {name: value for name, value in settings_of(own).items() if name in self._given}
        require_settings(saved, given, prefix)

        theirs = prefix + "_packed_params._packed_weight"
        if theirs in state and _PYTORCH_FORMATS.get(str(state[theirs].dtype)) == self.format:
            del state[prefix + "_packed_params.dtype"]
            state[prefix + "weight"] = _pack_like_pytorch(state.pop(theirs))
            saved = {"mode": "sum"}
        if prefix + "weight" in state and not saved and "mode" not in self._given:
            warnings.warn(
                f"{prefix}weight was saved without its mode, and the module was given none: "
                f"it pools with mode={self.mode!r}",
                stacklevel=1,
            )
        if self.row_map is None and prefix + "row_map" in state:
            self.row_map = state[prefix + "row_map"].to(self.weight.device, copy=True)
        self._take(saved)
        state[prefix + "layout"] = torch.tensor(self._layout(), device="cpu")
        super()._load_from_state_dict(state, prefix, *rest)


known_forwards.add(QuantizedEmbeddingBag.forward)


def keeping_types(
    fn: Callable[[Tensor], Tensor], buffers: Sequence[Tensor | None]
) -> Callable[[Tensor], Tensor]:
    """`fn`, except that where it would cast one of `buffers`, it only moves it."""

    def apply(tensor: Tensor) -> Tensor:
        if not any(tensor is buffer for buffer in buffers):
            return fn(tensor)
        sample = fn(tensor.new_empty(0))
        return fn(tensor) if sample.dtype == tensor.dtype else tensor.to(sample.device)

    return apply


def _padding_in(padding_idx: int | None, weight: Tensor, row_map: Tensor | None) -> int:
    """A module's attribute is negative only if it was assigned after the module was built."""
    if padding_idx is None:
        return NO_PADDING
    if padding_idx >= 0:
        return padding_idx
    return padding_of(padding_idx, len(weight if row_map is None else row_map))


@torch.fx.wrap  # one node of an fx graph, so that its branches see each call's arguments
def _pool_or_record(*arguments: Any) -> Tensor:
    if not _native.is_watched() and (output := _native.lookup_packed(*arguments)) is not None:
        return output
    if not can_run(arguments[0]):
        if in_onnx_export():
            raise NotImplementedError(
                "ONNX has no operator for the packed rows of a QuantizedEmbeddingBag: export an "
                "EmbeddingBag.from_pretrained(table.dequantize(), mode=table.mode) in its place"
            )
        if torch.jit.is_tracing():
            return ops.pool_packed.default(*arguments)  # type: ignore[no-any-return]
    return _pool_packed(*arguments)


def _pool_packed(
    input: Tensor,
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
) -> Tensor:
    if type(input) is NestedTensor:
        input, offsets, sample_weights = unnest(input, sample_weights)
        include_last_offset = True
    form = form_of(input, offsets, include_last_offset)
    pooling = pooling_of(mode)
    if sample_weights is not None:
        check_sample_weights(sample_weights, input, pooling)
    feature = Feature(0, pooling, _padding_in(padding_idx, weight, row_map), width)
    output, _ = pool(
        [weight],
        Lookups(input, offsets, sample_weights, form, (feature,)),
        dtype,
        keep_winners=False,
        packing=[FORMATS[format], width],
        row_maps=[row_map],
    )
    return output


# For TorchScript, whose tracer cannot record the lists that `bagjit::pool` takes.
library.define(
    "pool_packed(Tensor input, Tensor? offsets, Tensor? sample_weights, Tensor weight, "
    "Tensor? row_map, str format, int width, str mode, bool include_last_offset, "
    "int? padding_idx, ScalarType dtype) -> Tensor"
)
library.impl("pool_packed", _pool_packed, "CompositeImplicitAutograd")


def _require_quantizable(module: torch.nn.Module) -> None:
    name = type(module).__name__
    if isinstance(module, torch.nn.Embedding):
        raise TypeError(
            f"module is an {name}, which has no bags: quantize torch.nn.EmbeddingBag."
            "from_pretrained(module.weight), and call that with ids.reshape(-1, 1)"
        )
    if not (hasattr(module, "mode") and hasattr(module, "max_norm")):  # wrappers have these too
        raise TypeError(f"module is a {name}: must be an EmbeddingBag of floats")
    if isinstance(module, torch.nn.EmbeddingBag) and has_own_forward(module):
        raise ValueError(
            f"module, a {name}, has its own forward, which a quantized table would not run: "
            "quantize torch.nn.EmbeddingBag.from_pretrained(module.weight, mode=module.mode), and "
            "call that from your forward"
        )


def _pack_like_pytorch(quantized: Tensor) -> Tensor:
    """Their state holds the codes, the scales and the zero points apart."""
    scales = quantized.q_per_channel_scales().float()
    tail = torch.stack([scales, -scales * quantized.q_per_channel_zero_points().float()], dim=1)
    rows, row_bytes = quantized.shape
    if quantized.dtype == torch.quint4x2:
        tail, row_bytes = tail.half(), row_bytes // 2
    codes = quantized.int_repr().flatten()[: rows * row_bytes].view(rows, row_bytes)
    return torch.cat([codes, tail.view(torch.uint8)], dim=1)
