"""Which peers can be used here."""

import ctypes
import importlib
import importlib.metadata
import sys
from pathlib import Path

DISTRIBUTIONS = {"torch": "torch", "fbgemm_gpu": "fbgemm-gpu-cpu", "zentorch": "zentorch"}

versions: dict[str, str] = {}
skipped: list[str] = []


def load(package: str) -> bool:
    """Imports a peer, and records its version or why it is left out."""
    name = DISTRIBUTIONS[package]
    try:
        importlib.import_module(package)
    except Exception as error:  # a binary wheel for another PyTorch can raise anything
        skipped.append(f"{name}: {error}")
        return False
    versions[name] = importlib.metadata.version(name)
    return True


def require_vector_fbgemm() -> None:
    library = ctypes.CDLL(Path(sys.modules["fbgemm_gpu"].__file__).with_name("fbgemm.so"))
    if library._ZN6fbgemm20fbgemmInstructionSetEv() == 0:
        sys.exit("fbgemm-gpu-cpu sees no AVX2, so it would be timed on scalar code")
