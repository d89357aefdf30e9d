"""Decides whether a retrain's model takes the place of the previous one."""

from oarlock._base.options import option
from oarlock._base.types import JsonObject
from oarlock.fitting.job import Job
from oarlock.models.evaluation import CRITERION_TITLES, GAIN, GAIN_ERROR, PREVIOUS_PREFIX

#: Dropping a sound day for bad luck on its held-out rows would lose what it has to teach. So the
#: previous model has to be better by this many standard errors.
_STANDARD_ERRORS = 2
#: With labels that look broken, the new model's loss must be below this share of a constant's.
_SHARE_OF_CONSTANT = 0.98


def reason_to_keep_previous(job: Job, best: JsonObject, has_suspect_labels: bool) -> str | None:
    """Returns a warning if the previous model is to be kept, and None if the new one is.

    Args:
        job: What has been trained.
        best: The new model's best validation record.
        has_suspect_labels: Whether the labels look broken beside the previous model's predictions.
    """
    if GAIN not in best:
        return None
    metric = job.first.schema.head.criterion
    title = CRITERION_TITLES[metric]
    # Files that the user has named to validate on decide outright.
    is_outright = has_suspect_labels or job.held_out == "files"
    margin = 0 if is_outright else _STANDARD_ERRORS * best[GAIN_ERROR]
    if best[GAIN] < -margin:
        return (
            f"the previous model is kept, since it is better on the validation rows: its {title} "
            f"is {best[PREVIOUS_PREFIX + metric]:#.4g}, and the retrained one's "
            f"{best[metric]:#.4g}."
        )
    if not has_suspect_labels:
        return None
    # On labels of noise, forgetting everything looks like progress.
    totals = job.first.examples.validation_labels
    of_constant = totals.metrics_of(totals.best_constant())[metric]
    if best[metric] < _SHARE_OF_CONSTANT * of_constant:
        return None
    return (
        f"the previous model is kept, since retraining found nothing in these labels: its {title} "
        f"is {best[metric]:#.4g}, and their own mean's {of_constant:#.4g}. If the data has really "
        f"changed, train without {option('init_from')}."
    )


def figures_of_kept(best: JsonObject, keeps_previous: bool) -> JsonObject:
    """Returns the validation record, with the kept model's metrics under their plain names."""
    record = {name: value for name, value in best.items() if name not in (GAIN, GAIN_ERROR)}
    if keeps_previous:
        for name, value in best.items():
            if name.startswith(PREVIOUS_PREFIX):
                record[name.removeprefix(PREVIOUS_PREFIX)] = value
        record["loss"] = best["loss"] + best[GAIN]
    return record
