"""The names of an export's files and arrays, on which writing and reading agree."""

FORMAT_VERSION = 3

DESCRIPTION = "export.json"
WEIGHTS = "weights.safetensors"
PROGRAM = "dense.stablehlo"
#: This empty file is in the folder for as long as an export is being written there.
UNFINISHED = ".unfinished-export"


def weights_name(table: str) -> str:
    """The name of a table's values in the weights file."""
    return f"table/{table}/weights"


def keys_name(table: str) -> str:
    """The name of a keyed table's keys in the weights file."""
    return f"table/{table}/keys"


def scales_name(table: str) -> str:
    """The name of an int8 table's scales in the weights file."""
    return f"table/{table}/scales"
