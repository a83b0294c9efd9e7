"""GEMM with TMA and wgmma."""
