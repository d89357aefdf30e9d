"""Checks a batch of ids on the host, and packs it for the kernels."""
