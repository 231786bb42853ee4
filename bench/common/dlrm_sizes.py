"""The embedding tables of MLPerf's DLRM-v2, from the file that the C++ programs also read."""

import json
from pathlib import Path

_SIZES = json.loads(Path(__file__).with_name("dlrm_v2.json").read_text())

ROWS: tuple[int, ...] = tuple(_SIZES["rows"])
BAG_LENGTHS: tuple[int, ...] = tuple(_SIZES["bag_lengths"])
WIDTH: int = _SIZES["width"]
ADAGRAD: dict[str, float] = {"lr": _SIZES["lr"], "eps": 1e-8}
