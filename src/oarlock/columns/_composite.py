"""Columns that wrap others: to weight their ids, to cut them to a sequence, or to share a table."""

from collections.abc import Iterable

import numpy as np

from oarlock._base.bags import Bags, filtered, places
from oarlock._base.checks import check_integer
from oarlock.columns import arrow
from oarlock.columns.base import Column, ValueColumn


class Weighted(Column):
    """Gives each of a column's ids a weight, by which its vector is scaled when a bag is pooled.

    Args:
        column: A `Hashed`, `Vocabulary`, `Identity` or `Bucketized`.
        weights: The name of a table's column that has one number for each of its values. A null
            among them becomes NaN, which a lookup refuses.

    Raises:
        TypeError: If `column` is of another kind, or `weights` is not a string.

    Example:
        >>> import oarlock as ol
        >>> basket = ol.columns.Weighted(ol.columns.Identity("item", 10), "quantity")
        >>> bags = basket.encode({"item": [[4, 7], [2]], "quantity": [[1, 3], [2]]})
        >>> bags.values.tolist(), bags.weights.tolist()
        ([4, 7, 2], [1.0, 3.0, 2.0])
    """

    def __init__(self, column: Column, weights: str) -> None:
        if not isinstance(column, ValueColumn):
            raise TypeError(
                f"Only a column with one id for each value takes weights, got {column!r}."
            )
        arrow.check_key(weights)
        self._column = column
        self._weights_key = weights
        super().__init__(column.key, column.buckets)

    def encode(self, table: arrow.TableLike) -> Bags:
        """Encodes the wrapped column, with its weights. A value that gets no id loses its weight.

        Args:
            table: An Arrow, pandas or Polars table, or a dict of columns.

        Returns:
            A bag of int64 ids for each row, with a float32 weight for each id.

        Raises:
            ValueError: If either column is absent or of the wrong type, or a row does not have as
                many weights as values.
        """
        values, lengths = arrow.flatten_column(table, self.key)
        weights, weight_counts = arrow.flatten_column(table, self._weights_key)
        wrong_rows = np.flatnonzero(lengths != weight_counts)
        if len(wrong_rows):
            row = wrong_rows[0]
            raise ValueError(
                f"Row {row} has {lengths[row]} values in {self.key!r}, but "
                f"{weight_counts[row]} weights in {self._weights_key!r}."
            )
        numbers = arrow.as_floats(self._weights_key, weights)
        return self._column._encode_values(values, lengths, numbers)


class Sequence(Column):
    """Keeps the first ids of each row, for a `Feature` that looks them up without pooling.

    Args:
        column: Any column of ids but a `Weighted`.
        max_length: How many ids a row keeps. Give the feature this `max_sequence_length`.

    Attributes:
        max_length: As given.

    Raises:
        TypeError: If `column` gives no ids, or has weights.
        ValueError: If `max_length` is below 1.

    Example:
        >>> import oarlock as ol
        >>> history = ol.columns.Sequence(ol.columns.Identity("seen", 10), max_length=2)
        >>> bags = history.encode({"seen": [[4, 3, 2], [1]]})
        >>> bags.values.tolist(), bags.lengths.tolist()
        ([4, 3, 1], [2, 1])
    """

    def __init__(self, column: Column, max_length: int) -> None:
        if not isinstance(column, Column) or isinstance(column, Weighted):
            raise TypeError(f"A sequence needs a column of ids without weights, got {column!r}.")
        self._column = column
        self.max_length = check_integer(f"{column.key!r}: max_length", max_length, 1)
        super().__init__(column.key, column.buckets)

    def encode(self, table: arrow.TableLike) -> Bags:
        """Encodes the wrapped column, and cuts each bag to `max_length`.

        Args:
            table: An Arrow, pandas or Polars table, or a dict of columns.

        Returns:
            A bag of at most `max_length` int64 ids for each row.

        Raises:
            ValueError: If the wrapped column cannot encode the table.
        """
        bags = self._column.encode(table)
        return filtered(bags, places(bags.lengths) < self.max_length)


class Shared:
    """A group of columns whose ids index one embedding table.

    Args:
        columns: One or more columns of ids, with different keys and equal `buckets`.
        name: The table's name. By default it is made of the keys, as in TensorFlow.

    Attributes:
        name: The table's name.
        buckets: The number of rows that the table needs.

    Raises:
        TypeError: If there are no columns, or one gives no ids.
        ValueError: If two have the same key, or their `buckets` differ.

    Example:
        >>> import oarlock as ol
        >>> items = ol.columns.Shared([ol.columns.Identity(key, 10) for key in ("item", "seen")])
        >>> items.name, items.buckets
        ('item_seen_shared_embedding', 10)
        >>> items.encode({"item": [5], "seen": [[1, 2]]})["seen"].values.tolist()
        [1, 2]
    """

    def __init__(self, columns: Iterable[Column], name: str | None = None) -> None:
        given = list(columns)
        if not given or not all(isinstance(column, Column) for column in given):
            raise TypeError(f"Shared needs one or more columns of ids, got {given!r}.")
        self._columns = {column.key: column for column in given}
        if len(self._columns) < len(given):
            raise ValueError("Columns that share a table need different keys.")
        sizes = {column.key: column.buckets for column in given}
        if len(set(sizes.values())) > 1:
            raise ValueError(f"Columns that share a table need equal buckets, got {sizes}.")
        self.buckets = given[0].buckets
        self.name = name or "_".join([*sorted(self._columns), "shared_embedding"])

    def encode(self, table: arrow.TableLike) -> dict[str, Bags]:
        """Encodes each of the columns.

        Args:
            table: An Arrow, pandas or Polars table, or a dict of columns.

        Returns:
            Each column's bags under its key, in the order in which the columns were given.

        Raises:
            ValueError: If one of the columns cannot encode the table.
        """
        return {key: column.encode(table) for key, column in self._columns.items()}
