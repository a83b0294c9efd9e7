"""Whole models: from PyTorch and Hugging Face, and to and from disk."""
