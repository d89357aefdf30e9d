"""Records how the models of a chain of retrains have done on the rows that came after them.

One day's figure says as much about that day as about the model, so the last few say better what to
expect tomorrow.
"""

import statistics
from collections.abc import Mapping
from typing import TypeAlias

from oarlock.models.evaluation import PREVIOUS_PREFIX

#: The metrics of each run, oldest first.
History: TypeAlias = list[dict[str, float]]

_RECENT_PREFIX = "recent_"
_MAX_RUNS = 14
_METRICS = "auc", "log_loss", "accuracy", "rmse"


def extended(
    history: History, validation: Mapping[str, float | None], is_on_later_rows: bool
) -> History:
    """Adds a run's validation, if it shows how a model does on rows from after its training.

    A retrain adds the previous model's figures, since that model has seen none of its rows.
    """
    is_retrain = any(name.startswith(PREVIOUS_PREFIX) for name in validation)
    if not is_retrain and not is_on_later_rows:
        return history
    prefix = PREVIOUS_PREFIX if is_retrain else ""
    # With several labels, a metric's name ends in its label.
    names = [name for name in validation if name.partition("/")[0] in _METRICS]
    figures = {name: validation.get(prefix + name) for name in names}
    known = {name: value for name, value in figures.items() if value is not None}
    return [*history, known][-_MAX_RUNS:]


def recent_figures(history: History) -> dict[str, float]:
    """Returns the medians, which a broken day hardly moves. A single run has none."""
    if len(history) < 2:
        return {}
    figures = {}
    for name in dict.fromkeys(name for run in history for name in run):
        values = [run[name] for run in history if name in run]
        figures[_RECENT_PREFIX + name] = statistics.median(values)
    return figures | {_RECENT_PREFIX + "runs": len(history)}
