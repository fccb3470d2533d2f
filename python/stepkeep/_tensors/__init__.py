"""Converts torch tensors and NumPy arrays to the native module's raw tensors, and back."""
