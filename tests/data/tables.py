"""Small tables for the tests."""

import struct

import pyarrow as pa

from oarlock.data.cells import TEXT, Cells
from oarlock.data.scanning import read_chunks
from oarlock.data.sources import ReadHints, open_sources
from oarlock.data.sources._tfrecord import PROTOS
from oarlock.data.tfrecord import checksum


def cells(values):
    return Cells.from_arrow(pa.array([None if v is None else str(v) for v in values], TEXT))


def read(data, content=None, expected=()):
    """Every column as a list. With `content`, that is first written to `data`."""
    if content is not None:
        data.parent.mkdir(parents=True, exist_ok=True)
        data.write_bytes(content.encode() if isinstance(content, str) else content)
    columns = {}
    with open_sources(data, ReadHints(*expected)) as sources:
        for chunk in read_chunks(sources, sources[0].columns, notations={}):
            for name, column in chunk.items():
                columns.setdefault(name, []).extend(column.by_row().to_pylist())
    return columns


def framed(data):
    length = struct.pack("<Q", len(data))
    return length + struct.pack("<I", checksum(length)) + data + struct.pack("<I", checksum(data))


def example(**features):
    message = PROTOS.Example()
    for key, values in features.items():
        values = values if isinstance(values, list) else [values]
        kind = {str: "bytes", int: "int64", float: "float"}[type(values[0])]
        feature = getattr(message.features.entries.add(key=key).feature, kind)
        feature.value.extend([v.encode() for v in values] if kind == "bytes" else values)
    return framed(message.SerializeToString())
