"""Predicts from an exported model, without its code, its optimizers or a trainer."""

from oarlock.serving._load import load
from oarlock.serving._predictor import Predictor

__all__ = ["Predictor", "load"]
