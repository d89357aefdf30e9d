"""Decides whether a retrain's model takes the place of the previous one."""

from typing import Any

from oarlock.fitting._job import Job
from oarlock.serving._measures import GAIN, GAIN_ERROR, PREVIOUS, judged_by

#: Dropping a sound day for bad luck on its held-out rows would lose what it has to teach. So the
#: previous model has to be better by this many standard errors.
_BEYOND_CHANCE = 2
#: With labels that look broken, the new model must be this far below the best constant's loss.
_BELOW_CONSTANT = 0.98


def reason_to_keep_previous(job: Job, best: dict[str, Any], has_odd_labels: bool) -> str | None:
    """As a warning, or None if the new model is the one to keep. `best` is its validation."""
    if GAIN not in best:
        return None
    name = judged_by(job.first.schema.label)
    title = "RMSE" if name == "rmse" else "log-loss"
    # Files that the user has named as the judge decide outright.
    margin = 0 if has_odd_labels or job.held_out == "files" else _BEYOND_CHANCE * best[GAIN_ERROR]
    if best[GAIN] < -margin:
        return (
            f"Warning: the previous model is kept, since it is better on the validation rows: its "
            f"{title} is {best[PREVIOUS + name]:#.4g}, and the retrained one's {best[name]:#.4g}."
        )
    if not has_odd_labels:
        return None
    # On labels of noise, forgetting everything looks like progress.
    totals = job.first.examples.validated
    constant = totals.metrics_of(totals.best_constant())[name]
    if best[name] < _BELOW_CONSTANT * constant:
        return None
    return (
        f"Warning: the previous model is kept, since retraining found nothing in these labels: its "
        f"{title} is {best[name]:#.4g}, and their own mean's {constant:#.4g}. If the data has "
        "really changed, train without --init-from."
    )


def figures_of_kept(best: dict[str, Any], keeps_previous: bool) -> dict[str, Any]:
    """The validation record, with the kept model's metrics under their plain names."""
    record = {name: value for name, value in best.items() if name not in (GAIN, GAIN_ERROR)}
    if keeps_previous:
        previous = [name for name in record if name.startswith(PREVIOUS)]
        record |= {name.removeprefix(PREVIOUS): record[name] for name in previous}
        record["loss"] = best["loss"] + best[GAIN]
    return record
