"""What a quantized table's saved state says about its bytes: three integers.

They are the version, the format and the width. From version 2 the format's upper bits hold the
settings, because loaders that read in place, such as torch.distributed.checkpoint, need the same
keys and shapes in every version.
"""

from collections.abc import Mapping
from typing import Any

import torch

from bagjit._operations._lookups import NO_PADDING, POOLINGS

# The values of bagjit::Format.
FORMATS = {"int8": 4, "int4": 5, "int2": 6, "int8_tbe": 7, "int4_tbe": 8, "int2_tbe": 9}
_VERSION = 2
_MODES = {pooling: mode for mode, pooling in POOLINGS.items()}


def layout_of(format: str, width: int, pooling: int, last_offset: bool, padding: int) -> list[int]:
    code = FORMATS[format] | pooling << 8 | bool(last_offset) << 12 | (padding + 1) << 16
    return [_VERSION, code, width]


def settings_of(layout: list[int]) -> dict[str, Any]:
    version, code, _ = layout
    if version == 1:
        return {}
    padding = (code >> 16) - 1
    return {
        "mode": _MODES.get(code >> 8 & 15),
        "include_last_offset": bool(code >> 12 & 1),
        "padding_idx": None if padding == NO_PADDING else padding,
    }


def saved_settings(state: Mapping[str, Any], prefix: str, own: list[int]) -> dict[str, Any]:
    """Refuses rows of another format or width. A state with no layout is taken to have `own`'s."""
    if prefix + "layout" not in state:
        return {}
    saved = state[prefix + "layout"].tolist()
    if len(saved) != len(own) or not 1 <= saved[0] <= _VERSION or _rows(saved) != _rows(own):
        raise RuntimeError(
            f"{prefix}weight was saved as {_describe(saved)}: must be {_describe(own)} or earlier"
        )
    return settings_of(saved)


def require_settings(saved: Mapping[str, Any], own: Mapping[str, Any], prefix: str) -> None:
    for name, value in own.items():
        if saved.get(name, value) != value:
            raise RuntimeError(
                f"{prefix}weight was saved with {name}={saved[name]!r}, but the module has "
                f"{name}={value!r}: build it with the saved value, and assign another after loading"
            )


def require_layout(state: dict[str, Any], prefix: str, own: list[int]) -> None:
    """For a module whose settings are all fixed. Leaves `own` in the state."""
    require_settings(saved_settings(state, prefix, own), settings_of(own), prefix)
    state[prefix + "layout"] = torch.tensor(own, device="cpu")


def _rows(layout: list[int]) -> tuple[int, int]:
    return layout[1] & 255, layout[2]


def _describe(layout: list[int]) -> str:
    if len(layout) != 3:
        return f"layout {layout}"
    code, width = _rows(layout)
    format = next((name for name in FORMATS if FORMATS[name] == code), f"format {code}")
    return f"{format} of width {width}, state version {layout[0]}"
