"""Searches the legal configs of each kernel, and keeps what it measures."""
