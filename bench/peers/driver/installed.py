"""Which peers can be used here."""

import importlib
import importlib.metadata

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
