"""Everything that a ready model needs in order to predict, and nothing that only trains it.

`schema` encodes raw rows, `ranking` has the networks, and `heads` says what their outputs mean for
each task. `metrics` and `evaluation` measure predictions.
"""
