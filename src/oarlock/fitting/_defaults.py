"""The default settings, which follow from the number of rows. docs/guides/models.md lists them."""

from oarlock._base.arithmetic import ceil_div
from oarlock._base.checks import suggest
from oarlock.data.spelling import folded_name
from oarlock.fitting.config import Config, Split
from oarlock.models.schema import NumericFeature, Schema

#: With fewer rows than this, steps are few and noisy.
_SMALL_ROWS = 30_000
#: From this many rows on, one model replaces the ensemble, and finds its own crosses.
_LARGE_ROWS = 1_000_000
#: With more classes than this, an ensemble's table rows would be too wide.
_MAX_ENSEMBLE_OUTPUTS = 16
#: This many validation rows are enough to pick an epoch by.
_ENOUGH_VALIDATION_ROWS = 20_000
#: More than this many are not worth the time, however many rows there are.
_MAX_VALIDATION_ROWS = 200_000
#: Of large data without dates, only this many are held out. They are then too few to be worth a
#: final stage.
_LARGE_VALIDATION_ROWS = 30_000
#: In large data, this is the width of the vectors of numbers, and of integers as categories.
_NARROW_DIM = 3
#: Ids whose effects have no larger a standard deviation than this tell little.
_WEAK_EFFECT = 0.1
#: An epoch of an update takes at least this many steps, of at least as many rows.
_MIN_UPDATE_STEPS = 16
#: Training goes on for at least so many epochs and steps without a better validation.
_MIN_PATIENCE_EPOCHS = 3
_MIN_PATIENCE_STEPS = 100


def for_model(config: Config, rows: int, num_outputs: int) -> Config:
    """Fills in the size of the model and of its vocabularies, given all rows of the data."""
    is_large = rows >= _LARGE_ROWS
    if is_large and config.dim is None:
        config = config.with_defaults(numeric_dim=_NARROW_DIM)
    return config.with_defaults(
        model="deepfm",
        members=1 if is_large or num_outputs > _MAX_ENSEMBLE_OUTPUTS else 4,
        # With its linear weight, a row of 15 fills one line of a CPU's cache.
        dim=15 if is_large else 8,
        hidden=[64, 64],
        crosses=not is_large,
        min_count=max(2, rows // 5_000_000),
        max_values=1_000_000,
    )


def for_columns(config: Config, schema: Schema) -> Config:
    """Fills in the width of each column's ids, for a new model.

    An integer is both a number and an id. Its ids get the width of the numbers, unless they tell
    much more than its size does.

    Raises:
        ValueError: If a width is given for a column that has no ids.
    """
    spellings = {folded_name(x.columns[0]): x.columns[0] for x in schema.categorical}
    dims = {}
    stds = schema.prior_stds
    limits = {
        feature.column: max(stds[number], _WEAK_EFFECT)
        for number, feature in enumerate(schema.numeric, len(schema.categorical))
        if isinstance(feature, NumericFeature) and feature.part is None
    }
    for number, feature in enumerate(schema.categorical):
        if config.numeric_dim and stds[number] <= limits.get(feature.columns[0], 0):
            dims[feature.columns[0]] = config.numeric_dim
    for name, dim in (config.dims or {}).items():
        if folded_name(name) not in spellings:
            advice = suggest(name, spellings.values())
            raise ValueError(f"dims names {name!r}, which is no column of ids. {advice}")
        dims[spellings[folded_name(name)]] = dim
    return config.replace(dims=dims or None)


def has_final_stage(split: str, rows: int, held_out_rows: int) -> bool:
    """Returns whether the kept model is to learn from the rows that no member has trained on."""
    is_negligible = (
        split == "random" and rows >= _LARGE_ROWS and held_out_rows < 1.1 * _LARGE_VALIDATION_ROWS
    )
    return held_out_rows > 0 and not is_negligible


def validation_fraction(split: Split, rows: int, members: int, is_retrain: bool) -> float:
    """Returns the share of the latest rows to hold out, or the share that each member holds out.

    A first fit finds its crosses and priors in the other rows, so it leaves most rows for that. A
    retrain needs none for that and has few rows, so it is validated on as many as it can be.
    """
    if split == "latest":
        share = 0.5 if is_retrain else 0.1
    elif is_retrain and split == "random":
        share = min(0.25, 1 / members)
    else:
        share = min(0.1, 0.2 / members)
    max_rows: float = _MAX_VALIDATION_ROWS
    if split == "random":
        max_rows = _ENOUGH_VALIDATION_ROWS if rows < _LARGE_ROWS else _LARGE_VALIDATION_ROWS
        max_rows /= members
    return min(share, float(f"{max_rows / rows:.2g}"))


def for_first_fit(config: Config, rows: int, penalty: float) -> Config:
    """Fills in the settings for training from scratch on `rows` rows.

    `penalty` is the model's `ModelConstants.penalty`.
    """
    batch_size = min(config.batch_size or _batch_size(rows), rows)
    is_small = rows < _SMALL_ROWS
    epochs = 12 if is_small else max(1, min(8, round(3 * _LARGE_ROWS / rows)))
    return config.replace(batch_size=batch_size).with_defaults(
        epochs=epochs,
        patience=max(_patience(rows, batch_size), epochs // 2),
        l2=penalty / rows,
        table_learning_rate=0.125 if _SMALL_ROWS <= rows < _LARGE_ROWS else 0.05,
        dense_learning_rate=0.003 if rows < _LARGE_ROWS else 0.006,
        unknown_rate=0.0,
    )


def for_update(config: Config, rows: int, l2: float) -> Config:
    """Fills in the settings for training that starts from a model.

    An update counts each row once, however many epochs it takes.
    """
    usual_size = min(_batch_size(rows), max(_MIN_UPDATE_STEPS, rows // _MIN_UPDATE_STEPS))
    batch_size = min(config.batch_size or usual_size, rows)
    return config.replace(batch_size=batch_size).with_defaults(
        epochs=1 if rows >= 2 * _LARGE_ROWS else 2,
        patience=_patience(rows, batch_size),
        l2=l2,
        table_learning_rate=0.05,
        dense_learning_rate=0.003,
        unknown_rate=0.0,
    )


def _batch_size(rows: int) -> int:
    if rows < _LARGE_ROWS:
        return min(max(rows // 100, 128), 1024)
    return 2048 if rows < 4 * _LARGE_ROWS else 4096


def _patience(rows: int, batch_size: int) -> int:
    """Returns it in epochs. One epoch of a small file is too few steps to judge progress by."""
    steps_per_epoch = ceil_div(rows, batch_size)
    return max(_MIN_PATIENCE_EPOCHS, ceil_div(_MIN_PATIENCE_STEPS, steps_per_epoch))
