"""The checks that ids pass on the host."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from oarlock._base.bags import Bags
from oarlock._base.keys import FINGERPRINT, fingerprints
from oarlock._base.types import HostArray


def integers(what: str, values: ArrayLike) -> HostArray:
    """`values` as an integer array, with all of their bits."""
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError(
            f"{what} are lists of unequal length; pass them as Bags(values, lengths)."
        ) from None
    if array.dtype.kind in "iu":
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    if array.size == 0:
        return array.astype(np.int64)
    # NumPy turns integers that share no 64-bit type into floats or objects.
    exact = array if hasattr(values, "dtype") else np.asarray(values, object)
    if exact.dtype == object and all(
        type(x) is int or isinstance(x, np.integer) for x in exact.flat
    ):
        return np.array([int(value) for value in exact.flat], object).reshape(exact.shape)
    # pandas and Arrow give text as an array of objects.
    has_text_objects = array.dtype == object and any(isinstance(x, str | bytes) for x in array.flat)
    if has_text_objects or array.dtype == FINGERPRINT or array.dtype.kind in "SUT":
        raise TypeError(f"{what} must be integers, got text. For text, give the Table keys=Keys().")
    raise TypeError(f"{what} must be integers, got {array.dtype}.")


def integers_or_text(what: str, values: ArrayLike) -> HostArray:
    """Like `integers`, but text is accepted too, and becomes its fingerprints."""
    hashed = fingerprints(what, values)
    return integers(what, values) if hashed is None else hashed


def invalid_ids(
    what: str, ids: HostArray, table: str, rows: int, on_invalid: str
) -> NDArray[np.bool_] | None:
    """A mask of the ids that lie outside a table, or None if there are none.

    Args:
        what: What an error calls the ids.
        ids: Integers of any shape.
        table: What an error calls the table.
        rows: The table's number of rows.
        on_invalid: With "error", such an id raises a ValueError.
    """
    if ids.size == 0:
        return None
    if ids.dtype.kind == "i" and ids.itemsize >= 4:
        # Read as unsigned, a negative id is a huge one, so one pass checks both ends.
        if int(ids.view(f"u{ids.itemsize}").max()) < rows:
            return None
    elif int(ids.min()) >= 0 and int(ids.max()) < rows:
        return None
    invalid = (ids < 0) | (ids >= rows)
    if on_invalid == "error":
        position = int(invalid.argmax())
        others = int(invalid.sum()) - 1
        raise ValueError(
            f"{what}: id {ids.flat[position]} at position {position} is outside {table}, which "
            f"has {rows} rows (ids 0 to {rows - 1})."
            + (f" So are {others} more." if others else "")
            + ' Fix the ids, enlarge the table, or pass on_invalid="zero".'
        )
    return invalid


def checked_bags(what: str, bags: Bags, *, takes_text: bool = False) -> Bags:
    """The same bags as NumPy arrays that agree with each other."""
    values = (integers_or_text if takes_text else integers)(f"{what}: values", bags.values)
    lengths = integers(f"{what}: lengths", bags.lengths)
    if values.ndim != 1 or lengths.ndim == 0:
        raise ValueError(
            f"{what}: Bags need flat values and one length per bag, "
            f"got shapes {values.shape} and {lengths.shape}."
        )
    if lengths.size and lengths.min() < 0:
        raise ValueError(f"{what}: lengths must not be negative, got {lengths.min()}.")
    # Summed as floats, huge lengths cannot wrap around to the right total.
    total = lengths.sum(dtype=np.float64)
    if total != len(values):
        raise ValueError(
            f"{what}: lengths add up to {total:.0f}, but there are {len(values)} values."
        )
    weights = None
    if bags.weights is not None:
        with np.errstate(over="ignore"):
            weights = np.asarray(bags.weights, np.float32)
        if weights.shape != values.shape:
            raise ValueError(
                f"{what}: weights have shape {weights.shape}, but values have {values.shape}."
            )
        if not np.isfinite(weights).all():
            position = int(np.isfinite(weights).argmin())
            raise ValueError(f"{what}: the weight at position {position} is {weights[position]}.")
    return Bags(values, lengths.astype(np.int64, copy=False), weights)
