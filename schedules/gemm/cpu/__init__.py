"""GEMM on a CPU, in float32."""
