"""What the planner returns. Memory and time are for the busiest device."""

import dataclasses
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from oarlock._base.checks import printable
from oarlock.html.numbers import format_bytes, format_seconds

_LISTED_TABLES = 12


@dataclass(frozen=True)
class Placed:
    name: str
    rows: int
    dim: int
    ids_per_example: float
    sharding: str
    #: With its optimizer's state, on each device that has some of it.
    bytes_per_device: int


@dataclass(frozen=True)
class Remedy:
    """A change after which the job fits."""

    change: str
    devices: int
    memory_bytes: int

    def __str__(self) -> str:
        return f"with {self.change} ({format_bytes(self.memory_bytes)} a device)"


@dataclass(frozen=True, kw_only=True)
class Plan:
    """If nothing fits, this is the placement that needs the least memory."""

    hardware: str
    devices: int
    batch_size: int
    tables: tuple[Placed, ...] = field(repr=False)
    budget_bytes: int
    #: Weights and optimizer state; ids and exchanged rows; the dense model at its peak.
    table_bytes: int
    buffer_bytes: int
    dense_bytes: int
    compute_time_s: float
    tables_time_s: float
    exchange_time_s: float
    #: None if no number of them is enough.
    fewest_devices: int | None = None
    remedies: tuple[Remedy, ...] = ()
    #: What was guessed or left out, as sentences.
    notes: tuple[str, ...] = ()

    @property
    def shardings(self) -> dict[str, str]:
        return {table.name: table.sharding for table in self.tables}

    @property
    def memory_bytes(self) -> int:
        return self.table_bytes + self.buffer_bytes + self.dense_bytes

    @property
    def fits(self) -> bool:
        return self.memory_bytes <= self.budget_bytes

    @property
    def step_time_s(self) -> float:
        return sum(self._parts().values())

    @property
    def rows_per_s(self) -> float:
        return self.batch_size / self.step_time_s

    @property
    def bottleneck(self) -> str:
        """The longest of "compute", "tables" and "exchange"."""
        return max(self._parts().items(), key=lambda part: part[1])[0]

    def to_dict(self) -> dict[str, Any]:
        """For `json.dump`."""
        derived = ("fits", "memory_bytes", "step_time_s", "rows_per_s", "bottleneck")
        return {"version": 1, **{k: getattr(self, k) for k in derived}, **dataclasses.asdict(self)}

    def __str__(self) -> str:
        lines = [
            f"{self.devices:,} x {self.hardware}, batch {self.batch_size:,}: "
            f"{'it fits' if self.fits else 'it does not fit'}.",
            "",
            *self._placement(),
            "",
            f"Memory per device  {format_bytes(self.memory_bytes)} of "
            f"{format_bytes(self.budget_bytes)}: {memory_summary(self)}",
        ]
        if self.fits:
            parts = ", ".join(f"{k} {format_seconds(time)}" for k, time in self._parts().items())
            lines += [
                f"Step, estimated    {format_seconds(self.step_time_s)}: {parts}",
                f"Rows a second      {self.rows_per_s:,.0f}",
                f"Bottleneck         {self.bottleneck}",
            ]
        lines.append(f"Fewest devices     {self.fewest_devices or 'no number of them is enough'}")
        if not self.fits:
            lines += ["", *advice(self)]
        return "\n".join(map(printable, [*lines, *self.notes]))

    def _memory(self) -> str:
        return memory_summary(self)

    def _advice(self) -> list[str]:
        return advice(self)

    def _parts(self) -> dict[str, float]:
        return {k: getattr(self, f"{k}_time_s") for k in ("compute", "tables", "exchange")}

    def _placement(self) -> list[str]:
        tables = sorted(self.tables, key=lambda table: -table.rows * table.dim)
        width = max(len(printable(table.name)) for table in tables[:_LISTED_TABLES])
        row = f"{{:{max(width, 5)}}}  {{:>13}}  {{:>5}}  {{:>6}}  {{:10}}  {{:>10}}".format
        lines = [row("Table", "Rows", "Dim", "Ids", "Sharding", "Per device")]
        for t in tables[:_LISTED_TABLES]:
            sizes = f"{t.rows:,}", t.dim, f"{t.ids_per_example:.3g}"
            lines.append(
                row(printable(t.name), *sizes, t.sharding, format_bytes(t.bytes_per_device))
            )
        if rest := Counter(table.sharding for table in tables[_LISTED_TABLES:]):
            counts = ", ".join(f"{count:,} {sharding}" for sharding, count in rest.items())
            lines.append(f"and {rest.total():,} smaller: {counts}")
        return lines


def memory_summary(plan: Plan) -> str:
    """What takes up a device's memory, such as "tables 3.2 GB, buffers 14 MB"."""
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
