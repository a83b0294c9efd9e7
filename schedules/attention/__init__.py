"""Attention: softmax(q @ k.T) @ v, with no matrix of scores in memory."""
