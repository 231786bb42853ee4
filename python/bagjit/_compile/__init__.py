"""Turns the independent lookups of a captured graph into one call, in forward and in backward."""

from bagjit._compile.export import fuse_lookups
from bagjit._operations._pool import when_traced

__all__ = ["fuse_lookups"]


def _join_inductor() -> None:
    from bagjit._compile.inductor import install  # here, since only a capture needs it

    install()


when_traced.append(_join_inductor)
