"""Model files: a model's tables and their later changes, for a C++ server or for Python."""

from bagjit import _public
from bagjit.serving import _loaded
from bagjit.serving._limited import LimitedModel
from bagjit.serving._load import AlreadyApplied, TooEarly, load
from bagjit.serving._loaded import LoadedModel
from bagjit.serving._onnx import OnnxTables
from bagjit.serving._save import Exporter, save

__all__ = [
    "AlreadyApplied",
    "Exporter",
    "LimitedModel",
    "LoadedModel",
    "OnnxTables",
    "TooEarly",
    "load",
    "save",
]
_public.publish(__name__, _loaded.Features, _loaded.FeatureInfo)
