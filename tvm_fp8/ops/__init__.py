"""The operators, one in each module."""
