"""Matrix products, for `linear` and for the matmuls of a user's program."""
