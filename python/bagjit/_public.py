"""Gives public classes their public names, so that pickles name no private module."""

import sys


def publish(package: str) -> None:
    """Call it once the package has its `__all__`."""
    module = sys.modules[package]
    for name in module.__all__:
        if isinstance(value := getattr(module, name), type):
            value.__module__ = package
