"""Ready ranking models."""
