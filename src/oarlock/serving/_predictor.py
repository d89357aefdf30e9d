"""The interface of a model that has been loaded for serving."""

from typing import Protocol

from oarlock._base.types import PyTree


class Predictor(Protocol):
    """What `load` returns: a model that predicts any number of rows on the host.

    A ready model also has `probabilities(rows)` and `classes`, as the result of `oarlock.fit` has.
    A recommender has `recommend(users)` instead, and its `predict` raises an error.
    """

    def predict(self, rows: PyTree) -> PyTree:
        """Predicts some rows.

        Args:
            rows: For a ready model, raw values: one row as a dict, a list of those, a dict of
                columns, or a table. For an export of a `Trainer`, a batch like those it trained on.

        Returns:
            NumPy arrays with a first axis of rows. A ready model gives one, and an export of a
            `Trainer` gives them in the structure that its function returned.

        Raises:
            ValueError: If the rows lack something that the model reads, or have the wrong shape.
        """
