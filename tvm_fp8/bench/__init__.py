"""The benchmarks of `tvm-fp8 bench`, and their shapes."""
