"""Turns Arrow arrays of any lengths into bytes and back, for a file or for another process."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from oarlock.data.cells import TEXT, Cells

_VALUES = pa.schema({"value": TEXT})


def pack(arrays: Sequence[pa.Array]) -> pa.Buffer:
    # The arrays differ in length, so each is the one list in a batch of one row.
    lists = [pa.ListArray.from_arrays([0, len(array)], array) for array in arrays]
    batch = pa.record_batch(lists, names=[""] * len(lists))
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as stream:
        stream.write_batch(batch)
    return sink.getvalue()


def unpack(data: bytes | NDArray[np.uint8]) -> list[pa.Array]:
    batch = pa.ipc.open_stream(pa.py_buffer(data)).read_next_batch()
    return [column.values for column in batch.columns]


def pack_cells(cells: Cells) -> bytes:
    """Writes the values and then the codes. It leaves out the schema, which is slow to parse."""
    values = pa.RecordBatch.from_arrays([cells.array], schema=_VALUES).serialize()
    return b"".join([values, cells.codes.astype(np.min_scalar_type(len(cells.values))).data])


def unpack_cells(data: bytes) -> Cells:
    stream = pa.BufferReader(data)
    values = pa.ipc.read_record_batch(pa.ipc.read_message(stream), _VALUES).column(0)
    return Cells(values, np.frombuffer(data, np.min_scalar_type(len(values)), -1, stream.tell()))
