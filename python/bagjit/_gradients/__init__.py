"""Recorded gradients: what `.grad` holds for a table that a fused optimizer trains."""
