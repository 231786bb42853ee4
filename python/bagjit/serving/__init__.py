"""Model files: a model's tables and their later changes, for a C++ server or for Python."""

from bagjit.serving._load import LoadedModel, load
from bagjit.serving._save import Exporter, save

__all__ = ["Exporter", "LoadedModel", "load", "save"]
