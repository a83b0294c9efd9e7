"""Plumbing that any layer may use."""
