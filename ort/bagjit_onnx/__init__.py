"""bagjit's lookups for ONNX Runtime. `python -m bagjit_onnx convert` puts them into a model."""

from bagjit_onnx._library import library_path, update

__all__ = ["library_path", "update"]
