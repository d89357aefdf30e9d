"""Turns Arrow arrays of any lengths into bytes and back, for a file or for another process."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from oarlock.data.cells import Cells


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


def pack_cells(columns: Sequence[Cells]) -> pa.Buffer:
    codes = [pa.array(x.codes.astype(np.min_scalar_type(len(x.values)))) for x in columns]
    return pack([cells.array for cells in columns] + codes)


def unpack_cells(data: bytes) -> list[Cells]:
    arrays = unpack(data)
    codes = [array.to_numpy() for array in arrays[len(arrays) // 2 :]]
    return list(map(Cells, arrays, codes))
