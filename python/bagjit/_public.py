"""Gives classes names in public modules, so that pickles name no private one."""

import sys


def publish(package: str, *pickled: type) -> None:
    """Call it once the package has its `__all__`.

    Args:
        package: Its name.
        pickled: Private classes that its objects hold. They must keep their names.
    """
    module = sys.modules[package]
    for name in module.__all__:
        if isinstance(value := getattr(module, name), type):
            value.__module__ = package
    for cls in pickled:
        cls.__module__, cls.__qualname__ = package, f"_{cls.__name__}"
        setattr(module, cls.__qualname__, cls)
