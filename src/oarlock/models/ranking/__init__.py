"""The ready ranking models."""
