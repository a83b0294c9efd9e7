"""The schedule library: one file for each family of kernels, with its configs and its default."""
