"""GEMM with mma.sync, for any GPU, shape, format and scaling."""
