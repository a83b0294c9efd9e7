"""Decoding on any GPU, and whatever wgmma does not take."""
