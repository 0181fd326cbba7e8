"""Rotation and attention: PyTorch references beside their Triton kernels."""
