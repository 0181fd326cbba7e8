"""Kernel timings beside their peers."""
