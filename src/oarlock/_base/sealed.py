"""A JSON object that carries its own checksum, under the key "crc32"."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

_KEY = "crc32"


def sealed(contents: Mapping[str, Any]) -> bytes:
    return json.dumps({**contents, _KEY: _checksum(contents)}).encode()


def unsealed(stored: dict[str, Any], is_required: bool) -> dict[str, Any]:
    """The contents of parsed JSON. Formats from before there was a checksum do not require one."""
    contents = {key: value for key, value in stored.items() if key != _KEY}
    if (is_required or _KEY in stored) and stored.get(_KEY) != _checksum(contents):
        raise ValueError("its description does not match its checksum")
    return contents


def _checksum(contents: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(contents).encode())
