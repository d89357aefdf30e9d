"""Reads a job's rows, fits their schema, splits them and encodes them."""
