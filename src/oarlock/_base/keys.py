"""The keys of a keyed table on the host: integers of up to 64 bits, or the fingerprints of text."""

from typing import Literal, TypeAlias, get_args

import farmhash
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from oarlock._base.types import HostArray

#: A text's 64-bit FarmHash. It has a type of its own, so that it never passes for an integer key.
FINGERPRINT = np.dtype([("fingerprint", "<u8")])

#: Signed and unsigned integers may share a table. They only decide the type that keys come back in.
Kind: TypeAlias = Literal["signed", "unsigned", "text"]
KINDS: tuple[Kind, ...] = get_args(Kind)
#: The type in which each kind of key is given back.
KEY_TYPES: dict[Kind, DTypeLike] = {"signed": np.int64, "unsigned": np.uint64, "text": FINGERPRINT}


def fingerprints(what: str, values: ArrayLike) -> HostArray | None:
    """The fingerprint of each text, or None if `values` has no text. Bytes count as UTF-8.

    Raises:
        TypeError: Some of the values are text and others are not.
    """
    # NumPy would spell the numbers in a list that also has text, and make tuples of fingerprints.
    first = values[0] if isinstance(values, list | tuple) and values else None
    array = np.asarray(
        values, None if hasattr(values, "dtype") or isinstance(first, np.void) else object
    )
    if array.dtype.kind not in "OSUT":
        return array if array.dtype == FINGERPRINT else None
    items = array.ravel().tolist()
    is_text = {kind: issubclass(kind, str | bytes) for kind in set(map(type, items))}
    if not any(is_text.values()):
        return None
    if not all(is_text.values()):
        other = next(item for item in items if not is_text[type(item)])
        raise TypeError(
            f"{what} must be all text or all integers, but {other!r} is among text. Convert "
            'numbers with str, and replace missing values with a text such as "".'
        )
    hashes = np.fromiter(map(farmhash.fingerprint64, items), np.uint64, len(items))
    return hashes.view(FINGERPRINT).reshape(array.shape)


def key_bits(what: str, keys: HostArray) -> NDArray[np.uint64]:
    """The 64 bits of each integer or fingerprint. A negative integer has its two's complement."""
    if keys.dtype != object:
        return keys.view(np.uint64) if keys.itemsize == 8 else keys.astype(np.uint64)
    for key in keys.flat:
        if not -(2**63) <= key < 2**64:
            raise ValueError(
                f"{what}: the key {key} has more than 64 bits. Pass such keys as text."
            )
    return np.asarray(keys % 2**64, np.uint64)


def kind_of(keys: HostArray) -> Kind | None:
    """The kind of some integers or fingerprints, or None if there are none."""
    if not keys.size:
        return None
    if keys.dtype == FINGERPRINT:
        return "text"
    is_unsigned = keys.dtype == np.uint64 or (keys.dtype == object and keys.max() >= 2**63)
    return "unsigned" if is_unsigned else "signed"


def check_same_kind(what: str, table: str, known: Kind | None, given: Kind | None) -> None:
    """Refuses text for a table whose keys are integers, and the reverse."""
    if known is not None and given is not None and (known == "text") != (given == "text"):
        had, got = ("text", "integers") if known == "text" else ("integers", "text")
        raise TypeError(mixed_kinds(f"{what}: the keys of table {table!r} are {had}, not {got}"))


def mixed_kinds(finding: str) -> str:
    """The message for integers and text in one table."""
    return (
        f'{finding}. A table takes either integers or text, as 7 and "7" would be different keys. '
        "Convert all of its keys to one of the two."
    )
