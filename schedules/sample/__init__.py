"""Choosing the next token from a language model's logits."""
