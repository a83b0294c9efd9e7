"""Generating text: requests share steps of one graph, over a paged cache. Nothing here needs torch."""
