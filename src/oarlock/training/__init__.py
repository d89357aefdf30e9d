"""Trains, stores and scores the ready model."""
