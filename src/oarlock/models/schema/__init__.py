"""The fitted encoders that are stored with a model."""
