"""The names of an export's files and arrays, on which writing and reading agree."""

FORMAT_VERSION = 3

DESCRIPTION = "export.json"
WEIGHTS = "weights.safetensors"
PROGRAM = "dense.stablehlo"
#: This empty file is in the folder for as long as an export is being written there.
UNFINISHED = ".unfinished-export"

# These are the parts of a table, besides the others in `ROW_PARTS`.
WEIGHTS_PART = "weights"
KEYS = "keys"
CLOCK = "clock"
#: In a file that only changes a table, this comes before `IDS` and before each of `ROW_PARTS`.
CHANGED = "changed_"
#: The ids or the keys of the changed rows, and the keys that have lost their row.
IDS = "ids"
REMOVED = "removed_keys"


def array_name(table: str, part: str) -> str:
    """The name of a part of a table in a weights file."""
    return f"table/{table}/{part}"


def earlier_file(number: int) -> str:
    """The name of a weights file that is taken over from an earlier version. 0 is the oldest."""
    return f"earlier-{number}.safetensors"
