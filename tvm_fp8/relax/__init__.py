"""Quantizing and building Relax modules."""
