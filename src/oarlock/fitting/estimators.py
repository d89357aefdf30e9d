"""`oarlock.fit` as estimators, for scikit-learn's pipelines, cross-validation and searches."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from oarlock._base.types import HostArray
from oarlock.data.in_memory import ColumnLike, TableLike, column_keys
from oarlock.data.spelling import folded_name
from oarlock.fitting.api import Model, fit
from oarlock.fitting.config import Split, Use
from oarlock.models.ranking.families import FamilyName

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import Tags, check_array, check_consistent_length, column_or_1d
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "oarlock.Classifier and oarlock.Regressor need scikit-learn 1.6 or later. "
        'To install it, run: pip install "scikit-learn>=1.6"'
    ) from error


# scikit-learn reads the parameters from the signature of `__init__`, which the dataclass writes.
@dataclass(kw_only=True, repr=False, eq=False)
class _Estimator(BaseEstimator):  # type: ignore[misc]
    """The parameters are the settings of `oarlock.fit`, and None leaves one to be worked out.

    They are `model`, `members`, `dim`, `dims`, `numeric_dim`, `hidden`, `crosses`, `epochs`,
    `patience`, `batch_size`, `table_learning_rate`, `dense_learning_rate`, `l2`, `unknown_rate`,
    `min_count`, `max_values`, `validation_fraction`, `split`, `split_by` and `columns`.
    `random_state` is the `seed`.

    Attributes:
        model_: What `oarlock.fit` has returned, with `explain` and `export`.
        n_features_in_: The number of columns.
        feature_names_in_: Their names, if they had any. Otherwise they go by x0, x1 and so on.
    """

    model: FamilyName | None = None
    members: int | None = None
    dim: int | None = None
    dims: Mapping[str, int] | None = None
    numeric_dim: int | None = None
    hidden: Sequence[int] | None = None
    crosses: bool | None = None
    epochs: int | None = None
    patience: int | None = None
    batch_size: int | None = None
    table_learning_rate: float | None = None
    dense_learning_rate: float | None = None
    l2: float | None = None
    unknown_rate: float | None = None
    min_count: int | None = None
    max_values: int | None = None
    validation_fraction: float | None = None
    split: Split | None = None
    split_by: str | None = None
    columns: Mapping[str, Use] | None = None
    random_state: int | np.random.RandomState | None = None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.categorical = tags.input_tags.string = True
        return tags

    def _read(self, X: TableLike, is_fitting: bool) -> dict[str, ColumnLike]:
        """Returns the columns by name. Their number and names must stay those of the fit."""
        # A data frame stays as it is, since one array would lose the types of its columns.
        if hasattr(X, "columns"):
            columns = [X[key] for key in column_keys(X)]
        else:
            X = check_array(X, dtype=None, ensure_all_finite=False, estimator=self)
            columns = list(X.T)
        validate_data(self, X, reset=is_fitting, skip_check_array=True)
        names = getattr(self, "feature_names_in_", [f"x{n}" for n in range(len(columns))])
        return dict(zip(names, columns, strict=True))

    def _fit(
        self, columns: dict[str, ColumnLike], y: HostArray, weights: HostArray | None, task: str
    ) -> Self:
        if len(y) < 2:
            raise ValueError(
                "X has 1 sample, and a model needs rows to learn from and to validate on."
            )
        settings = {name: _as_setting(value) for name, value in self.get_params().items()}
        seed = settings.pop("random_state")
        if isinstance(seed, np.random.RandomState):
            seed = int(seed.randint(2**31))
        label = _unused_name("y", columns)
        columns[label] = y
        if weights is not None:
            name = settings["weight"] = _unused_name("sample_weight", columns)
            columns[name] = weights
        check_consistent_length(*columns.values())
        self.model_: Model = fit(columns, label, task=task, seed=seed, **settings)  # type: ignore[arg-type]
        return self

    def _fitted_columns(self, X: TableLike) -> dict[str, ColumnLike]:
        check_is_fitted(self, "model_")
        return self._read(X, is_fitting=False)


class Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """A scikit-learn classifier that takes ids, text, lists, dates and gaps as they are.

    Its parameters are the settings of `oarlock.fit`, and `random_state` is the seed.

    Attributes:
        classes_: The sorted classes, in the order of `predict_proba`.

    Example:
        >>> import oarlock as ol
        >>> ads = [["shoes"], ["loans"]] * 200
        >>> classifier = ol.Classifier(model="linear").fit(ads, [1, 0, 1, 0, 0, 0, 1, 1] * 50)
        >>> classifier.predict([["shoes"], ["loans"]]).tolist()
        [1, 0]
    """

    def fit(self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Trains a new model.

        Args:
            X: A pandas, Polars or Arrow table, or an array of shape [rows, columns].
            y: The class of each row.
            sample_weight: The weight of each row.

        Raises:
            ValueError: If there is only one class, and as for `oarlock.fit`.
        """
        columns = self._read(X, is_fitting=True)
        labels = _checked_labels(y, dtype=None)
        check_classification_targets(labels)
        classes, numbers = np.unique(labels, return_inverse=True)
        weights = _checked_weights(sample_weight, labels)
        num_classes = len(classes if weights is None else np.unique(numbers[weights > 0]))
        if num_classes < 2:
            raise ValueError("y has only one class in the rows that count. Give it two or more.")
        # The model learns the classes' numbers, as it would take "A" and "a" for one class.
        self._fit(columns, numbers, weights, "binary" if num_classes == 2 else "multiclass")
        self.classes_ = classes
        return self

    def predict_proba(self, X: TableLike) -> NDArray[np.float64]:
        """Returns the probabilities for the rows of `X`, with the shape [rows, classes]."""
        columns = self._fitted_columns(X)
        known = self.model_.probabilities(columns)
        # The model lacks a class whose rows all had a weight of 0.
        probabilities = np.zeros((len(known), len(self.classes_)))
        probabilities[:, np.array(self.model_.classes, int)] = known
        return probabilities

    def predict(self, X: TableLike) -> HostArray:
        """Returns the likeliest class for each row of `X`."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]


class Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """A scikit-learn regressor that takes ids, text, lists, dates and gaps as they are.

    Its parameters and its attributes are those of `Classifier`, less `classes_`.
    """

    def fit(self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Trains a new model.

        Args:
            X: A pandas, Polars or Arrow table, or an array of shape [rows, columns].
            y: The quantity of each row.
            sample_weight: The weight of each row.

        Raises:
            ValueError: If `y` has a value that is not finite, and as for `oarlock.fit`.
        """
        columns = self._read(X, is_fitting=True)
        labels = _checked_labels(y, np.float64)
        return self._fit(columns, labels, _checked_weights(sample_weight, labels), "regression")

    def predict(self, X: TableLike) -> NDArray[np.float64]:
        """Returns the quantity for each row of `X`."""
        columns = self._fitted_columns(X)
        return self.model_.predict(columns)


def _checked_labels(y: ArrayLike | None, dtype: type | None) -> HostArray:
    if y is None:
        raise ValueError("fit requires y to be passed, but the target y is None.")
    return column_or_1d(check_array(y, dtype=dtype, ensure_2d=False, input_name="y"), warn=True)


def _checked_weights(sample_weight: ArrayLike | None, labels: HostArray) -> HostArray | None:
    if sample_weight is None:
        return None
    weights = column_or_1d(sample_weight, dtype=np.float64)
    check_consistent_length(weights, labels)
    if not weights.any():
        raise ValueError("Every sample_weight is zero. Give some rows a weight.")
    return weights


def _as_setting(value: object) -> object:
    """Searches draw NumPy's numbers and grids hold tuples, while settings are plain TOML values."""
    if isinstance(value, tuple | list | np.ndarray):
        return list(map(_as_setting, value))
    return value.item() if isinstance(value, np.generic) else value


def _unused_name(name: str, names: Collection[str]) -> str:
    taken = set(map(folded_name, names))
    while name in taken:
        name += "_"
    return name
