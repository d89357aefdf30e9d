"""The formats in which weights are stored: checkpoints, exports and TensorFlow's checkpoints."""
