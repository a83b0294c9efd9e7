"""Formats, their codec and their scales, in NumPy alone."""
