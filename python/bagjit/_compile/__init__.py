"""Turns the independent lookups of a captured graph into one call, in forward and in backward."""

from bagjit._compile import operators
from bagjit._compile.export import fuse_lookups

__all__ = ["fuse_lookups", "operators"]
