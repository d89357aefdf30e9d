"""The settings that follow from the number of rows."""

import math

from oarlock.fitting._config import Config
from oarlock.models.ranking._network import PENALTY

#: Below the first, steps are few and noisy. From the second on, one wider network replaces the
#: ensemble, and is left to find its own crosses.
_SMALL, _LARGE = 30_000, 1_000_000
#: Enough to pick an epoch by; and as many as are worth the time where rows are plenty.
_VALIDATION_ROWS, _MOST_VALIDATION_ROWS = 20_000, 200_000
#: An epoch of an update takes at least this many steps, of at least as many rows.
_FEWEST_STEPS = 16


def before_split(config: Config, rows: int, outputs: int) -> Config:
    is_large = rows >= _LARGE
    return config.filled(
        model="deepfm",
        members=1 if is_large or outputs > 16 else 4,
        dim=16 if is_large else 8,
        hidden=[128, 128] if is_large else [64, 64],
        crosses=not is_large,
        min_count=max(2, rows // 5_000_000),
        max_values=1_000_000,
    )


def validation_fraction(split: str, rows: int, members: int, is_retrain: bool) -> float:
    """The share of the latest rows, or the share that each member holds out.

    A first fit finds its crosses and spreads in the other rows, so it leaves most for that. A
    retrain needs none for that and has few rows, so it is judged on as many as it can be.
    """
    if split == "latest":
        share = 0.5 if is_retrain else 0.1
    elif is_retrain and split == "random":
        share = min(0.25, 1 / members)
    else:
        share = min(0.1, 0.2 / members)
    is_plain = split == "random" and rows < _LARGE
    most = _VALIDATION_ROWS / members if is_plain else _MOST_VALIDATION_ROWS
    return min(share, float(f"{most / rows:.2g}"))


def after_split(config: Config, rows: int, is_version_1: bool) -> Config:
    config = config.replace(batch_size=min(config.batch_size or _batch_size(rows), rows))
    if is_version_1:
        return config.filled(epochs=100, patience=_patience(config, rows), l2=50 / rows)
    epochs = 12 if rows < _SMALL else max(1, min(8, round(3 * _LARGE / rows)))
    return config.filled(
        epochs=epochs,
        patience=max(_patience(config, rows), epochs // 2),
        l2=PENALTY / rows,
        table_learning_rate=0.05 if rows < _SMALL else 0.125,
        dense_learning_rate=0.003,
        unknown_rate=0.0,
    )


def for_update(config: Config, rows: int, l2: float) -> Config:
    """For training that starts from a model. The rows count once, however many epochs there are."""
    usual = min(_batch_size(rows), max(_FEWEST_STEPS, rows // _FEWEST_STEPS))
    config = config.replace(batch_size=min(config.batch_size or usual, rows))
    return config.filled(
        epochs=1 if rows >= 2 * _LARGE else 2,
        patience=_patience(config, rows),
        l2=l2,
        table_learning_rate=0.05,
        dense_learning_rate=0.003,
        unknown_rate=0.0,
    )


def _batch_size(rows: int) -> int:
    return min(max(rows // 100, 128), 1024) if rows < 4 * _LARGE else 4096


def _patience(config: Config, rows: int) -> int:
    """An epoch of a small file is too few steps to judge progress by."""
    assert config.batch_size is not None
    return max(3, math.ceil(100 / math.ceil(rows / config.batch_size)))
