"""Puts the name of a table or a feature into the errors of its call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

FAULTS = IndexError, RuntimeError, TypeError, ValueError
_PATH = "_path_in_model"
_MEND = "Check the ids, give the table more rows, or fold them with bagjit.functional.hash_ids"


def name_table(table: Module, path: str) -> None:
    """An empty path takes its name away."""
    if path:
        vars(table)[_PATH] = path
    else:
        vars(table).pop(_PATH, None)


def reword(error: Exception, before: str, after: str = "") -> None:
    """In place, so that it keeps its class and its traceback."""
    if not torch.compiler.is_compiling() and len(error.args) == 1:
        error.args = (f"{before}{error.args[0]}{after}",)


def call_for(table: Module, look_up: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """TorchScript cannot parse a `forward` that has a `try`."""
    try:
        return look_up(*arguments)
    except FAULTS as error:
        path, is_bad_index = vars(table).get(_PATH), isinstance(error, IndexError)
        reword(error, f"table {path!r}: " if path else "", f". {_MEND}" if is_bad_index else "")
        raise
