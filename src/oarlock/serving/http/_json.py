"""JSON as both protocols use it, with NaN and Infinity as bare words."""

import base64
from collections.abc import Sequence
from typing import NamedTuple

import pydantic_core

from oarlock._base.types import Json, JsonObject
from oarlock.serving.http._limits import Refusal


class Response(NamedTuple):
    status: int
    body: bytes
    headers: Sequence[tuple[bytes, bytes]]


def parse_object(body: bytes) -> JsonObject:
    try:
        parsed = pydantic_core.from_json(body, allow_inf_nan=True)
    except ValueError as error:
        if str(error).startswith("recursion limit"):
            raise Refusal(413, "The JSON is nested over 200 levels deep.") from None
        raise ValueError(f"The body is not JSON: {error}.") from None
    if not isinstance(parsed, dict):
        raise ValueError("The body must be a JSON object.")
    return parsed


def dump(value: Json) -> bytes:
    return pydantic_core.to_json(value, inf_nan_mode="constants")


def respond(
    value: Json, status: int = 200, headers: Sequence[tuple[bytes, bytes]] = ()
) -> Response:
    return Response(status, dump(value), [(b"content-type", b"application/json"), *headers])


def is_encoded_bytes(value: Json) -> bool:
    """Returns whether this is TensorFlow Serving's form of bytes, {"b64": "..."}."""
    return isinstance(value, dict) and len(value) == 1 and isinstance(value.get("b64"), str)


def decoded_bytes(column: str, value: Json) -> Json:
    """Returns what `is_encoded_bytes` stands for, and any other value as it is."""
    if not is_encoded_bytes(value):
        return value
    try:
        return as_text(base64.b64decode(value["b64"], validate=True))
    except ValueError:
        raise ValueError(f"Column {column!r} has a 'b64' value that is not Base64.") from None


def as_text(data: bytes) -> str | bytes:
    """Decodes UTF-8. Other bytes stay as they are, for the model to spell as in training."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data
