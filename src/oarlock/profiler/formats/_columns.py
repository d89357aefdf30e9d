"""Decodes many small protobuf messages at once, into NumPy columns.

A loop over the messages in Python takes five times as long. Protobuf reads messages that follow one
another as a single message, in which a repeated field gathers all of their values. But a zero is
not written at all, so the values alone do not show which message each came from. A marker message
between every two messages shows that.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError, Message

from oarlock.profiler.formats.trace import Ints, Mask

#: The marker's value in every integer field. No real time or id is likely to equal it.
_MARKER = -0x0A51_0C4D_3B2E_1F07


class Columns(NamedTuple):
    """Decoded messages.

    Attributes:
        integers: By the name of an integer field, its value in each message.
        stats: The entries of the `stats` fields of all messages, still serialized.
        stat_owners: For each of those entries, the index of its message.
    """

    integers: dict[str, Ints]
    stats: list[bytes]
    stat_owners: Ints


def decode_columns(batch_type: type[Message], serialized: Sequence[bytes]) -> Columns:
    """Decodes messages that have integer fields, and perhaps a repeated field named `stats`.

    Args:
        batch_type: A message class with the same fields as the messages, but all of them repeated.
        serialized: The messages.

    Raises:
        DecodeError: A message is damaged.
    """
    fields = [field.name for field in batch_type.DESCRIPTOR.fields]
    integer_fields = [name for name in fields if name != "stats"]
    marker = batch_type(**{name: [_MARKER] for name in integer_fields})
    if "stats" in fields:
        marker.stats.append(b"")
    batch = batch_type.FromString(marker.SerializeToString().join([b"", *serialized, b""]))
    count = len(serialized)

    integers = {}
    for name in integer_fields:
        values = np.asarray(getattr(batch, name), np.int64)
        closing_markers = _marker_positions(values == _MARKER, count)[1:]
        # Before each closing marker is the message's value, or the opening marker if that is zero.
        last_values = values[closing_markers - 1]
        integers[name] = np.where(last_values == _MARKER, 0, last_values)
    if "stats" not in fields:
        return Columns(integers, [], np.zeros(0, np.int64))

    stats = batch.stats[:]
    is_marker = ~np.fromiter(map(bool, stats), bool, len(stats))
    stats_per_message = np.diff(_marker_positions(is_marker, count)) - 1
    owners = np.repeat(np.arange(count), stats_per_message)
    return Columns(integers, list(filter(None, stats)), owners)


def _marker_positions(is_marker: Mask, message_count: int) -> Ints:
    positions = np.flatnonzero(is_marker)
    if len(positions) != message_count + 1:
        raise DecodeError("A message runs into the next.")
    return positions
