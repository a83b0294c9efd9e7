"""The kernels around the grouped GEMMs of a mixture of experts."""
