"""Compiling, calling, saving and opening whole models."""
