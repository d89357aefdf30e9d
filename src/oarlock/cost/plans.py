"""What the table planner returns, and how it is printed.

The planner itself is `oarlock.embedding.planner`. Its result is defined here so that `compare` can
set it beside a profile.
"""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from oarlock._base.checks import printable
from oarlock._base.types import JsonObject
from oarlock.html.numbers import format_bytes, format_seconds

_JSON_VERSION = 1
#: A printed plan lists this many of the largest tables, and only counts the others.
_LISTED_TABLES = 12


@dataclass(frozen=True)
class TablePlacement:
    """A table, and the sharding that a plan gives it."""

    name: str
    rows: int
    dim: int
    ids_per_example: float
    sharding: str
    #: Its weights and its optimizer's state, on each device that has some of it.
    bytes_per_device: int


@dataclass(frozen=True)
class Remedy:
    """A change after which a job fits, with the devices and the memory that it then needs."""

    #: A phrase such as "row-wise Adagrad".
    change: str
    devices: int
    memory_bytes: int

    def __str__(self) -> str:
        return f"with {self.change} ({format_bytes(self.memory_bytes)} a device)"


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How to shard a job's tables, and what a training step then costs the busiest device.

    `Embedding.plan` returns one, and `print(plan)` shows it. If no placement fits, it is the one
    that needs the least memory.

    Attributes:
        hardware: The name of the hardware.
        devices: How many devices it is for.
        batch_size: The examples in a step, over all devices.
        tables: Each table's size, sharding and bytes per device.
        budget_bytes: The memory that one device may use.
        table_bytes: The weights and optimizer state of the tables on one device.
        buffer_bytes: The ids and the exchanged rows on one device.
        dense_bytes: The peak memory of the dense model on one device.
        compute_time_s: The time of the dense model in a step.
        tables_time_s: The time of lookups and updates in a step.
        exchange_time_s: The time of collectives in a step.
        fewest_devices: The least number of devices on which the job fits, or None if there is none.
        remedies: For a job that does not fit, each change that would be enough by itself.
        notes: What was guessed or left out, as sentences.
    """

    hardware: str
    devices: int
    batch_size: int
    tables: tuple[TablePlacement, ...] = field(repr=False)
    budget_bytes: int
    table_bytes: int
    buffer_bytes: int
    dense_bytes: int
    compute_time_s: float
    tables_time_s: float
    exchange_time_s: float
    fewest_devices: int | None = None
    remedies: tuple[Remedy, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def shardings(self) -> dict[str, str]:
        """By table name: "replicated", "table", "rows" or "columns"."""
        return {table.name: table.sharding for table in self.tables}

    @property
    def memory_bytes(self) -> int:
        """All that one device needs."""
        return self.table_bytes + self.buffer_bytes + self.dense_bytes

    @property
    def fits(self) -> bool:
        """Whether `memory_bytes` is within the budget."""
        return self.memory_bytes <= self.budget_bytes

    @property
    def step_time_s(self) -> float:
        """The sum of the times of compute, tables and exchange."""
        return sum(step_parts(self).values())

    @property
    def rows_per_s(self) -> float:
        """The examples that all devices together train on in a second."""
        return self.batch_size / self.step_time_s

    @property
    def bottleneck(self) -> str:
        """The longest of "compute", "tables" and "exchange"."""
        parts = step_parts(self)
        return max(parts, key=lambda name: parts[name])

    def to_dict(self) -> JsonObject:
        """Returns the fields and the derived figures, in a form that `json.dump` takes."""
        return {
            "version": _JSON_VERSION,
            "fits": self.fits,
            "memory_bytes": self.memory_bytes,
            "step_time_s": self.step_time_s,
            "rows_per_s": self.rows_per_s,
            "bottleneck": self.bottleneck,
            **dataclasses.asdict(self),
        }

    def __str__(self) -> str:
        verdict = "it fits" if self.fits else "it does not fit"
        memory = f"{format_bytes(self.memory_bytes)} of {format_bytes(self.budget_bytes)}"
        lines = [
            f"{self.devices:,} x {self.hardware}, batch {self.batch_size:,}: {verdict}.",
            "",
            *_table_lines(self.tables),
            "",
            f"Memory per device  {memory}: {memory_summary(self)}",
        ]
        if self.fits:
            parts = [f"{name} {format_seconds(time)}" for name, time in step_parts(self).items()]
            lines += [
                f"Step, estimated    {format_seconds(self.step_time_s)}: {', '.join(parts)}",
                f"Rows a second      {self.rows_per_s:,.0f}",
                f"Bottleneck         {self.bottleneck}",
            ]
        fewest = (
            "no number of them is enough" if self.fewest_devices is None else self.fewest_devices
        )
        lines.append(f"Fewest devices     {fewest}")
        if not self.fits:
            lines += ["", *advice(self)]
        return "\n".join(map(printable, [*lines, *self.notes]))


def step_parts(plan: Plan) -> dict[str, float]:
    """The seconds of each part of a step, by the name that reports give it."""
    return {
        "compute": plan.compute_time_s,
        "tables": plan.tables_time_s,
        "exchange": plan.exchange_time_s,
    }


def memory_summary(plan: Plan) -> str:
    """What takes up a device's memory, such as "tables 3.20 GB, buffers 14.0 MB"."""
    parts = {
        "tables": plan.table_bytes,
        "buffers": plan.buffer_bytes,
        "dense model": plan.dense_bytes,
    }
    return ", ".join(f"{name} {format_bytes(size)}" for name, size in parts.items() if size)


def advice(plan: Plan) -> list[str]:
    """Sentences that say how to make a job fit that does not."""
    if not plan.remedies:
        return ["Use fewer rows, a smaller dim or batch, or devices with more memory."]
    return [f"It fits {remedy}." for remedy in plan.remedies]


def _table_lines(tables: Sequence[TablePlacement]) -> list[str]:
    """A header, a line for each of the largest tables, and one for all the others."""
    by_size = sorted(tables, key=lambda table: table.rows * table.dim, reverse=True)
    cells = [["Table", "Rows", "Dim", "Ids", "Sharding", "Per device"]]
    for table in by_size[:_LISTED_TABLES]:
        cells.append(
            [
                printable(table.name),
                f"{table.rows:,}",
                str(table.dim),
                f"{table.ids_per_example:.3g}",
                table.sharding,
                format_bytes(table.bytes_per_device),
            ]
        )
    name_width = max(len(row[0]) for row in cells)
    lines = [
        f"{name:{name_width}}  {rows:>13}  {dim:>5}  {ids:>6}  {sharding:10}  {size:>10}"
        for name, rows, dim, ids, sharding, size in cells
    ]
    unlisted = Counter(table.sharding for table in by_size[_LISTED_TABLES:])
    if unlisted:
        counts = ", ".join(f"{count:,} {sharding}" for sharding, count in unlisted.items())
        lines.append(f"and {unlisted.total():,} smaller: {counts}")
    return lines
