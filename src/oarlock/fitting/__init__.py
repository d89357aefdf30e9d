"""Trains, stores and scores the ready ranking model."""
