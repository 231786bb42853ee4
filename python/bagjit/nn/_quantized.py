"""Tables of 8, 4 or 2 bits a value, for inference."""

import copy
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from bagjit._extension._ops import ops
from bagjit._ids._maps import Keys, keys_of
from bagjit._ids._saving import SavesKeys
from bagjit._ids._translate import NO_CAPTURE, require_eager_or_compiled, translated
from bagjit._operations._pool import pool
from bagjit._plan import NO_PADDING, NO_POOLING, UNPOOLED, Feature, append
from bagjit._pytorch._arguments import (
    lookups_of_table,
    over_values,
    padding_of,
    pooling_in,
    pooling_of,
)
from bagjit._pytorch._packed_rows import (
    HoldsPackedRows,
    as_rows,
    keeping_types,
    scaled_tables,
    stored_form,
    table_of,
    tables_holding,
    unguarded,
)
from bagjit._pytorch._torch_private import has_hooks
from bagjit.nn._float_source import evaluated_weight, require_quantizable, served_weight
from bagjit.nn._packed_lookup import padding_in, pool_or_record
from bagjit.nn._plain import copy_hooks, known_forwards
from bagjit.nn._quantized_layout import (
    FORMATS,
    code_of,
    codes_per_byte,
    is_fp8,
    layout_of,
    pack_like_pytorch,
    packing_of,
    require_settings,
    saved_settings,
    scale_in,
    settings_of,
)
from bagjit.nn._scores import dot_of_quantized
from bagjit.nn._table_names import call_for

Self = TypeVar("Self", bound="QuantizedTable")

torch.fx.wrap("pool_or_record")  # one node of an fx graph, so its branches see each call's inputs

# By name, since PyTorch means to remove these types.
_PYTORCH_FORMATS = {"torch.quint8": "int8", "torch.quint4x2": "int4"}
_DEFAULTS = {
    "mode": "mean",
    "include_last_offset": False,
    "padding_idx": None,
    "output_dtype": torch.float32,
}
_IN_LAYOUT = frozenset((*_DEFAULTS, "format", "embedding_dim", "row_map", "id_map", "weight"))


class QuantizedTable(SavesKeys, HoldsPackedRows):
    """What the pooled and the unpooled module share."""

    _float_class: ClassVar[type[torch.nn.Module]]

    weight: Tensor
    row_map: Tensor | None
    layout: Tensor
    format: str
    scale: float  # only in FP8, since a subclass or a hook may use the name for its own ends
    _code: int  # the layout's, against which each lookup checks it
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
        scale: float = 1.0,
        _weight: Tensor | None = None,
        _id_map: Keys | None = None,
    ) -> None:
        super().__init__()
        packing_of(format, scale)
        row_bytes = ops.row_bytes(FORMATS[format], embedding_dim)
        if _weight is None:
            _weight = torch.zeros(num_embeddings, row_bytes, dtype=torch.uint8)
        if self._float_class is torch.nn.Embedding:
            if mode is not None or include_last_offset is not None:
                raise TypeError("a QuantizedEmbedding has no bags, so no mode or last offset")
            mode = UNPOOLED
        elif mode is not None:
            pooling_of(mode)
        if _id_map is not None and row_map is not None:
            raise ValueError("row_map: a table keyed by raw ids cannot have one")
        if padding_idx is not None and _id_map is None:
            rows = num_embeddings if row_map is None else len(row_map)
            padding_idx = padding_of(padding_idx, rows)
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        self.format = format
        if _id_map is not None:
            self.id_map = _id_map
        values = mode, include_last_offset, padding_idx, output_dtype
        given = {n: value for n, value in zip(_DEFAULTS, values, strict=True) if value is not None}
        vars(self).update(_DEFAULTS | given)
        self._given = tuple(given)  # the settings that no load or cast may change
        self.register_buffer("weight", stored_form(_weight, embedding_dim))
        self.register_buffer("row_map", row_map)
        # The bytes alone tell neither their format nor their scale. It is never on the meta device.
        self.register_buffer("layout", torch.zeros(3, dtype=torch.int64, device="cpu"))
        self._write_layout(scale)

    @classmethod
    def from_float(
        cls: type[Self], module: torch.nn.Module, format: str = "int8", **options: Any
    ) -> Self:
        """Quantizes the table that a call of the module in eval mode would use.

        The result has the module's mode, padding, offsets, ids, output type and forward hooks. An
        FP8 table's `scale` is by default the least power of two under which its values fit.

        Args:
            module: An Embedding or an EmbeddingBag of floats. It stays as it is.
            format: The layout of the rows, such as "int8", "int4" or "fp8_e4m3".
            **options: The constructor's keyword arguments.
        """
        require_quantizable(module, cls._float_class)
        packing_of(format)
        if (weight := evaluated_weight(module)).is_meta:
            row_bytes = ops.row_bytes(FORMATS[format], weight.shape[1])
            packed = weight.new_empty(len(weight), row_bytes, dtype=torch.uint8)
        else:
            weight = served_weight(module, packs=True)
            if is_fp8(format) and "scale" not in options:
                options["scale"] = ops.fp8_scale(weight, FORMATS[format])
            packed = ops.quantize(weight, packing_of(format, options.get("scale", 1.0)))
        keys = copy.deepcopy(keys_of(module))
        return cls._in_place_of(module, packed, format, _id_map=keys, **options)

    @classmethod
    def _in_place_of(
        cls: type[Self], module: torch.nn.Module, packed: Tensor, format: str, **options: Any
    ) -> Self:
        is_bag = cls._float_class is torch.nn.EmbeddingBag
        names = ("mode", "include_last_offset", "padding_idx") if is_bag else ("padding_idx",)
        options = {name: getattr(module, name) for name in names} | options
        quantized = cls.from_packed(packed, format, **options)
        quantized._take({"output_dtype": evaluated_weight(module).dtype})
        taken = [n for n in ("format", "layout", "row_map", "scale") if hasattr(quantized, n)]
        copy_hooks(module, quantized)
        for name in taken:
            if has_hooks(quantized) and hasattr(module, name):
                raise ValueError(
                    f"the module's hooks may read its attribute {name!r}, a name that a quantized "
                    "table needs for itself: rename it"
                )
        return quantized

    @classmethod
    def from_packed(
        cls: type[Self],
        weight: Tensor,
        format: str = "int8",
        embedding_dim: int | None = None,
        **options: Any,
    ) -> Self:
        """Uses packed rows with no copy, such as those of PyTorch's `embedding_bag_byte_prepack`.

        Args:
            weight: A uint8 matrix. View a float8 tensor as uint8.
            format: The layout of its rows.
            embedding_dim: Give it if the rows end in padding.
            **options: The constructor's keyword arguments.
        """
        weight = unguarded(weight)
        if weight.dtype != torch.uint8 or weight.ndim < 2 or weight.shape[2:] not in ((), (1,)):
            raise ValueError(
                f"weight is a {weight.ndim}-D tensor of {weight.dtype}: must be 2-D and uint8"
            )
        code = packing_of(format)
        code_bytes = weight.shape[1] - ops.row_bytes(code, 0)
        room = max(code_bytes, 0) * codes_per_byte(format)
        width = room if embedding_dim is None else embedding_dim
        if weight.shape[1] < ops.row_bytes(code, width):
            raise ValueError(
                f"weight has rows of {weight.shape[1]} bytes: "
                f"{format} needs {ops.row_bytes(code, width)} for a width of {width}"
            )
        if weight.shape[1] != width:
            weight = as_rows(weight)
        return cls(len(weight), width, format, _weight=weight, **options)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The stored rows as floats.

        Args:
            dtype: The result's type.
        """
        table: Tensor = ops.dequantize(table_of(self), self._packing(), self.embedding_dim, dtype)
        return table

    def dot(self, input: Tensor | None, query: Tensor, offsets: Tensor | None = None) -> Tensor:
        """`bagjit.functional.embedding_dot` with this table's rows and settings. It runs no hooks.

        Args:
            input: [..., K] indices or raw ids, flat ones with `offsets`, or None for every row.
            query: [..., D], or [B, D] for B bags. The scores have its type.
            offsets: Where each query's indices start, if `input` is flat.
        """
        return call_for(self, dot_of_quantized, self, input, query, offsets)

    def _look_up(self, input: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Tensor:
        settings = (
            self._code,
            self.embedding_dim,
            self.mode,
            self.include_last_offset,
            self.padding_idx,
            self.output_dtype,
        )
        if torch.jit.is_scripting():
            return torch.ops.bagjit.pool_packed(  # type: ignore[no-any-return]
                input, offsets, weights, self.weight, self.row_map, self.layout, *settings
            )
        if keys_of(self) is None:
            own = self._buffers
            tensors = input, offsets, weights, own["weight"], own["row_map"], own["layout"]
            return call_for(self, pool_or_record, *tensors, *settings)
        if self.mode == UNPOOLED:
            return over_values(self._look_up_ids, input)
        return self._look_up_ids(input, offsets, weights)

    def _look_up_ids(
        self, ids: Tensor, offsets: Tensor | None = None, weights: Tensor | None = None
    ) -> Tensor:
        require_eager_or_compiled(ids)
        tables = [table_of(self)]
        feature = self._packed(Feature(0, pooling_in(self.mode), translated=True), tables)
        call = lookups_of_table(feature, ids, offsets, weights, self.include_last_offset)
        call = translated([self], [self.num_embeddings], call)
        return pool(tables, call, self.output_dtype)[0]

    def _packed(self, feature: Feature, tensors: list[Tensor]) -> Feature:
        """The feature on these rows. Their layout and row map join the call's tensors."""
        own = self._buffers  # an attribute takes three classes' `__getattr__`
        layout, row_map = append(tensors, own["layout"]), append(tensors, own["row_map"])
        return feature._replace(
            code=self._code, width=self.embedding_dim, layout=layout, row_map=row_map
        )

    def extra_repr(self) -> str:
        text = f"{self.num_embeddings}, {self.embedding_dim}, {self.format!r}"
        text += f", mode={self.mode!r}" * (self.mode != UNPOOLED)
        return text + f", scale={self._fp8_scale()}" * (self._fp8_scale() != 1)

    def __prepare_scriptable__(self) -> "QuantizedTable":
        if keys_of(self):
            raise NotImplementedError(NO_CAPTURE)
        return self

    def __getattr__(self, name: str) -> Any:
        if name == "scale" and self._has_scale():
            return self._fp8_scale()
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "scale" and self._has_scale():
            self._write_layout(value)
            return
        if name not in _IN_LAYOUT or "_code" not in vars(self):
            super().__setattr__(name, value)
            return
        scale = self._fp8_scale()
        if name == "format":
            packing_of(value, scale)
        elif name == "weight":
            value = unguarded(value)
            if value.dtype != torch.uint8:
                raise TypeError(f"weight has type {value.dtype}: must be packed rows of uint8")
            value = stored_form(value, self.embedding_dim)
            if self._has_scale() and self not in (holders := tables_holding(value)) and holders:
                scale = holders[0]._fp8_scale()
        elif name in _DEFAULTS:
            self._given = (*(given for given in self._given if given != name), name)
        super().__setattr__(name, value)
        self._write_layout(scale)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_code" in state:
            if self._has_scale():
                scaled_tables[id(self)] = self
            return
        own = vars(self)  # as 0.1.0 or 0.2.0 pickled it, when the layout only described these
        own.pop("_packing", None)
        if own.get("id_map") is None:
            own.pop("id_map", None)
        own.setdefault("_given", tuple(n for n in _DEFAULTS if own[n] != _DEFAULTS[n]))
        self._buffers["weight"] = stored_form(table_of(self), self.embedding_dim)
        self._buffers["layout"] = torch.zeros(3, dtype=torch.int64, device="cpu")
        self._write_layout(own.pop("scale") if self._has_scale() else 1.0)

    def _has_scale(self) -> bool:
        return is_fp8(vars(self).get("format", ""))

    def _fp8_scale(self) -> float:
        is_known = self._has_scale() and not self.layout.is_meta
        return scale_in(self.layout.tolist()) if is_known else 1.0

    def _meaning_of_bytes(self) -> tuple[str, float]:
        return self.format, self._fp8_scale()

    def _packing(self) -> int:
        """For reading the rows without the layout, which this checks as a lookup does."""
        own = self._layout(self._fp8_scale())
        if not self.layout.is_meta:
            require_settings(saved_settings({"layout": self.layout}, "", own), settings_of(own), "")
        return packing_of(self.format, scale_in(own))

    def _take(self, settings: dict[str, Any]) -> None:
        """Changes those of the settings that the user has not given."""
        vars(self).update({name: settings[name] for name in settings if name not in self._given})

    def _layout(self, scale: float) -> list[int]:
        padding = NO_PADDING  # a raw id would not fit
        if not keys_of(self):
            padding = padding_in(self.padding_idx, table_of(self), self.row_map)
        pooling = NO_POOLING if self._float_class is torch.nn.Embedding else pooling_of(self.mode)
        packing, pruned = packing_of(self.format, scale), self.row_map is not None
        code = code_of(self.format, pooling, self.include_last_offset, padding, pruned)
        return layout_of(code, self.embedding_dim, packing, self._stored().ndim)

    def _write_layout(self, scale: float) -> None:
        """In place, since a captured program or a state may share it, as it shares the weight."""
        values = self._layout(scale)
        self._code, layout = values[1], torch.tensor(values, device="cpu")
        if self.layout.is_meta:
            self.layout = layout
        else:
            with torch.inference_mode(self.layout.is_inference()):
                self.layout.copy_(layout)
        if self._has_scale():
            scaled_tables[id(self)] = self

    def _stored(self) -> Tensor:
        return self._buffers["weight"]  # type: ignore[return-value]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """A cast sets the output's type, and never reaches the buffers, as `type` would."""
        dtype = fn(torch.empty(0, dtype=self.output_dtype, device=self._stored().device)).dtype
        if dtype.is_floating_point:
            self._take({"output_dtype": dtype})
        layout = self.layout
        super()._apply(keeping_types(fn, (self._stored(), self.row_map, layout)), recurse)
        self.layout = layout  # whose values neither `to_empty` nor the meta device would keep
        if layout.is_meta:
            self._write_layout(1.0)
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Also takes the state of `torch.ao.nn.quantized.EmbeddingBag`."""
        earlier_scale = scale = self._fp8_scale()
        own = self._layout(scale)
        saved = saved_settings(state, prefix, own)
        given = {name: value for name, value in settings_of(own).items() if name in self._given}
        require_settings(saved, given, prefix)
        if saved.get("mode") == UNPOOLED != self.mode:
            raise RuntimeError(f"{prefix}weight was saved by a QuantizedEmbedding, with no mode")
        if keys_of(self):
            saved.pop("padding_idx", None)

        key, theirs = prefix + "weight", prefix + "_packed_params._packed_weight"
        if theirs in state and _PYTORCH_FORMATS.get(str(state[theirs].dtype)) == self.format:
            del state[prefix + "_packed_params.dtype"]
            state[key] = pack_like_pytorch(state.pop(theirs))
            saved = {"mode": "sum"}
        fits = key not in state
        if isinstance(state.get(key), Tensor):
            state[key] = stored_form(unguarded(state[key]), self.embedding_dim)
            fits = state[key].shape == self._stored().shape
            if prefix + "layout" in state:  # the scale goes with the bytes
                scale = scale_in(state[prefix + "layout"].tolist())
            if not saved and "mode" not in self._given:
                warnings.warn(
                    f"{key} was saved without its mode, and the module was given none: "
                    f"it pools with mode={self.mode!r}",
                    stacklevel=1,
                )
        packing_of(self.format, scale)
        row_map = state.pop(prefix + "row_map", None) if self.row_map is None else None
        state[prefix + "layout"] = torch.tensor(own, device="cpu")
        super()._load_from_state_dict(state, prefix, *rest)
        if fits:  # otherwise the rows have stayed, so what tells their meaning stays too
            if row_map is not None:
                self.row_map = row_map.to(self._stored().device, copy=True)
            self._take(saved)
            self._write_layout(scale)
            # A state may hold tied rows once, as safetensors saves them.
            for tied in tables_holding(self._stored()) if scale != earlier_scale else ():
                if tied._has_scale() and tied._fp8_scale() == earlier_scale:
                    tied._write_layout(scale)


class QuantizedEmbeddingBag(QuantizedTable):
    """An EmbeddingBag whose `weight` is a uint8 buffer of packed rows.

    A setting that is not given comes from the state that is loaded, and until then is "mean", no
    last offset and no padding.

    Args:
        num_embeddings: The number of stored rows. They are empty, for `load_state_dict`.
        embedding_dim: The values in a row.
        format: "int8", "int4" or "int2", the same with "_tbe", "fp8_e4m3", "fp8_e5m2" or "fp8_tbe".
        mode: "sum", "mean" or "max".
        include_last_offset: Whether `offsets` ends with the end of the last bag.
        padding_idx: A row that is left out of its bag.
        output_dtype: If it is not given, it is float32 and follows casts such as `.bfloat16()`.
        row_map: For a pruned table, an int32 tensor with the stored row of each original row, or -1
            for a row of zeros.
        scale: Multiplies the values of an FP8 table. No other table has this attribute.
    """

    _float_class = torch.nn.EmbeddingBag

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return self._look_up(input, offsets, per_sample_weights)


class QuantizedEmbedding(QuantizedTable):
    """A QuantizedEmbeddingBag with no pooling, so with no `mode` or `include_last_offset`."""

    _float_class = torch.nn.Embedding

    def forward(self, input: Tensor) -> Tensor:
        return self._look_up(input, None, None)


known_forwards.update((QuantizedEmbeddingBag.forward, QuantizedEmbedding.forward))
