"""How the models of a chain of retrains have done on the rows that came after them.

One day's figure says as much about that day as about the model, so the last few say better what to
expect tomorrow.
"""

import statistics
from typing import Any, TypeAlias

from oarlock.serving._measures import PREVIOUS

#: The metrics of each run, oldest first.
History: TypeAlias = list[dict[str, float]]

RECENT = "recent_"
_MOST_RUNS = 14
_METRICS = "auc", "log_loss", "accuracy", "rmse"


def extended(history: History, validation: dict[str, Any], is_for_later_rows: bool) -> History:
    """A retrain adds the previous model's figures, since that model has seen none of its rows."""
    is_retrain = any(name.startswith(PREVIOUS) for name in validation)
    if not is_retrain and not is_for_later_rows:
        return history
    figures = {name: validation.get(PREVIOUS * is_retrain + name) for name in _METRICS}
    return [*history, {name: own for name, own in figures.items() if own is not None}][-_MOST_RUNS:]


def recent_figures(history: History) -> dict[str, Any]:
    """Medians, which a broken day hardly moves. A single run has none."""
    if len(history) < 2:
        return {}
    values = {name: [run[name] for run in history if name in run] for name in _METRICS}
    medians = {RECENT + name: statistics.median(own) for name, own in values.items() if own}
    return medians | {RECENT + "runs": len(history)}
