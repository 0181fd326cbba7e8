"""Rotary geometry, encodings and the methods that make them. Plain NumPy: no torch."""
