"""Lookups, norms and the input block as operations on tensors, with their gradients."""
