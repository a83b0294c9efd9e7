"""Prefill on Hopper, with TMA and wgmma."""
