"""A JSON object that carries its own checksum, under the key "crc32"."""

import json
import zlib
from collections.abc import Mapping

from oarlock._base.types import Json, JsonObject

_KEY = "crc32"


def sealed(contents: Mapping[str, Json]) -> bytes:
    """The JSON text of `contents`, with the checksum added."""
    return json.dumps({**contents, _KEY: checksum(contents)}).encode()


def unsealed(stored: JsonObject, is_required: bool) -> JsonObject:
    """The contents of a parsed object, without the checksum.

    Args:
        stored: What `json.loads` made of the result of `sealed`.
        is_required: False for a format from before there was a checksum, which may lack one.

    Raises:
        ValueError: The contents do not match the checksum.
    """
    contents = {key: value for key, value in stored.items() if key != _KEY}
    if (is_required or _KEY in stored) and stored.get(_KEY) != checksum(contents):
        raise ValueError("its description does not match its checksum")
    return contents


def checksum(contents: Mapping[str, Json]) -> int:
    """The CRC-32 of the JSON text of `contents`."""
    return zlib.crc32(json.dumps(contents).encode())
