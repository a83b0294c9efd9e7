"""Compiled kernels on NumPy, PyTorch and TVM tensors."""
