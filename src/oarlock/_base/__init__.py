"""Small helpers that every package shares. They know nothing of models or devices."""
