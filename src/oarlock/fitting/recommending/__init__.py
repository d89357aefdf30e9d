"""Trains a recommender on a log of events: the work of `oarlock train --user --item`.

`_log` numbers the events and holds some out, `_side_columns` turns joined files into ids, `_recipe`
has the tables, the batches and the loss, `_validation` measures each epoch, `_retraining` compares
a retrain with the previous model, and `_run` takes a folder from the data to a model.
"""

from oarlock.fitting.recommending._folder import RecommenderFolder
from oarlock.fitting.recommending._run import is_wanted, train_recommender
from oarlock.fitting.recommending._settings import Settings

__all__ = ["RecommenderFolder", "Settings", "is_wanted", "train_recommender"]
