"""Reads the manifest of a checkpoint in format version 1.

That version stored each process's pieces as an Orbax checkpoint: a Zarr array for each piece, in
one uncompressed chunk. Such a chunk is just the piece's bytes, so only its file's name differs.
"""

from oarlock._base.types import JsonObject


def upgraded(contents: JsonObject) -> JsonObject:
    """The manifest's contents as version 2 has them."""
    return contents | {"pieces": [_upgraded_piece(piece) for piece in contents["pieces"]]}


def _upgraded_piece(piece: JsonObject) -> JsonObject:
    # Zarr names a chunk by its position along each axis, and "0" if the array has no axes.
    chunk = ".".join(["0"] * len(piece["index"])) or "0"
    return {
        "array": piece["array"],
        "index": piece["index"],
        "file": f"process-{piece['process']}/{piece['key']}/{chunk}",
        "crc32c": piece["crc32c"],
    }
