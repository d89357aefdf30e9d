"""A run's records, as lines of metrics.jsonl and as TensorBoard's events, in a local folder."""

import contextlib
import json
import time
from pathlib import Path

from oarlock._base.files import naming, replacing
from oarlock._base.types import Json, JsonObject
from oarlock.training._progress import Progress

METRICS = "metrics.jsonl"


class Logs:
    """Appends to a folder's metrics, and to an events file of its own, until it is closed."""

    def __init__(self, folder: Path) -> None:
        # Importing it takes a while, and reading a run does not need it.
        from tensorboardX.event_file_writer import EventsWriter

        self._folder = folder
        self._metrics = folder / METRICS
        with naming(folder):
            self._events = EventsWriter(f"{folder.absolute()}/events", f".{time.time_ns()}")

    def add(self, record: JsonObject) -> None:
        """Write a record, which has a "split" and a "step", to both files."""
        with naming(self._metrics), self._metrics.open("a") as file:
            print(json.dumps(record), file=file)
        self.plot(record["split"], record["step"], record)

    def plot(self, group: str, step: int, record: JsonObject) -> None:
        """Write a record's numbers for TensorBoard alone. Any thread may call this."""
        values = [
            {"tag": f"{group}/{name}", "simple_value": value}
            for name, value in record.items()
            if name != "step" and isinstance(value, int | float)
        ]
        self._write_event(step=step, summary={"value": values})

    def rewind(self, progress: Progress) -> None:
        """Forget the records from after `progress`, since their steps are about to be redone."""
        if self._metrics.exists():
            with (
                replacing(self._metrics) as partial,
                self._metrics.open("rb") as lines,
                partial.open("wb") as kept,
            ):
                kept.writelines(line for line in lines if _is_in_the_past(line, progress))
        # At this event TensorBoard drops what it has from the step on.
        self._write_event(step=progress.step + 1, session_log={"status": "START"})

    def close(self) -> None:
        """Close the events file."""
        # A record that could not be written has been reported already.
        with contextlib.suppress(OSError):
            self._events.close()

    def _write_event(self, **fields: Json) -> None:
        from tensorboardX.proto.event_pb2 import Event

        with naming(self._folder):
            self._events.write_event(Event(wall_time=time.time(), **fields))
            self._events.flush()


def _is_in_the_past(line: bytes, progress: Progress) -> bool:
    """A line that a crash has cut off is dropped too."""
    try:
        record = json.loads(line)
    except ValueError:
        return False
    if not line.endswith(b"\n"):
        return False
    step = record.get("step", 0)
    if progress.validation_is_due and record.get("split") == "validation":
        return step < progress.step
    return step <= progress.step
