"""The parts that Hopper's kernels are assembled from. None of them knows an operator."""
