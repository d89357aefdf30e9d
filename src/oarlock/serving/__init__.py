"""Predicts from an exported model, without its code or its optimizers."""

from oarlock.serving._load import load

__all__ = ["load"]
