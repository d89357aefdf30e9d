"""Converts a schema to and from the JSON that runs and exports store."""

import pydantic

from oarlock._base.types import JsonObject
from oarlock.models.schema import _version_2
from oarlock.models.schema._schema import Schema

#: The format in which new runs, and the schemas in them, are written.
FORMAT_VERSION = 3

_ADAPTER = pydantic.TypeAdapter(Schema)


def schema_to_json(schema: Schema) -> JsonObject:
    return _ADAPTER.dump_python(schema, mode="json", by_alias=True)


def schema_from_json(stored: JsonObject, format_version: int) -> Schema:
    """Reads the schema of a run or an export that has this format version."""
    if format_version == 2:
        stored = _version_2.upgrade(stored)
    return _ADAPTER.validate_python(stored)


def refuse_version_1(location: object, format_version: int) -> None:
    """Raises a ValueError for a run or a ready model from before the first release."""
    if format_version == 1:
        raise ValueError(
            f"{location} has format version 1, which is from before Oarlock's first release and "
            "can no longer be read. Train the model again, in a new folder."
        )
