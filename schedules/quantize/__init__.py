"""Kernels that find the scales of a matrix and encode it."""
