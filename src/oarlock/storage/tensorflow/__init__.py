"""Reads TensorFlow's checkpoints, without TensorFlow."""

from oarlock.storage.tensorflow._bundle import read_tensorflow

__all__ = ["read_tensorflow"]
