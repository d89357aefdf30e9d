"""What `estimate` and `measure` return. Every figure is for one device."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from oarlock._base.checks import printable
from oarlock.cost.devices import Hardware
from oarlock.html.numbers import format_bytes, format_seconds


@dataclass(frozen=True)
class Array:
    #: A symbolic size is a string, such as "batch" or "2*batch".
    shape: tuple[int | str, ...]
    dtype: str
    #: A scalar's value, if it is a constant.
    value: Any = None

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Op:
    """One operation. Its figures are totals over the `count` times that it runs."""

    primitive: str
    inputs: tuple[Array, ...]
    outputs: tuple[Array, ...]
    count: float
    #: None if they are not known.
    flops: int | None
    #: What it reads from memory and writes to it. A fused operation passes its result on instead.
    bytes_accessed: int
    compute_time_s: float
    memory_time_s: float
    time_s: float
    #: Operations that are fused have the same number. None for one that does no work.
    kernel: int | None
    file: str
    line: int
    scope: str
    backward: bool


@dataclass(frozen=True)
class Buffer:
    #: An argument's path, or the primitive that made it.
    name: str
    array: Array
    bytes: int
    file: str = ""
    line: int = 0


@dataclass(frozen=True, kw_only=True)
class Cost:
    """The cost of one call. `a + b` is that of two functions whose arrays are all kept."""

    hardware: Hardware
    #: A multiply-add is 2. Integer arithmetic takes time, but counts only in matrix products.
    flops: int
    bytes_accessed: int
    time_s: float
    compute_time_s: float
    memory_time_s: float
    exchange_time_s: float
    #: Arguments, results and temporaries at the fullest moment, given what is donated.
    peak_memory_bytes: int
    #: If nothing were ever freed or fused.
    worst_case_memory_bytes: int
    #: The most that any one kernel reads and writes, and the same without its largest input.
    best_case_memory_bytes: int
    streaming_memory_bytes: int
    #: The largest first.
    alive_at_peak: tuple[Buffer, ...] = field(repr=False)
    ops: tuple[Op, ...] = field(repr=False)
    #: What had to be guessed or left out, as sentences.
    unknowns: tuple[str, ...] = ()
    #: Whether `time_s` is from runs, and `peak_memory_bytes` from the compiler.
    measured: bool = False

    @property
    def inaccurate(self) -> bool:
        return bool(self.unknowns)

    @property
    def fits(self) -> bool:
        return self.peak_memory_bytes <= self.hardware.memory_bytes

    def to_dict(self) -> dict[str, Any]:
        """For `json.dump`."""
        flags = {"version": 1, "inaccurate": self.inaccurate, "fits": self.fits}
        return flags | dataclasses.asdict(self)

    def __add__(self, other: "Cost") -> "Cost":
        if not isinstance(other, Cost):
            return NotImplemented
        if other.hardware != self.hardware:
            raise ValueError(f"Costs on {self.hardware.name} and {other.hardware.name} do not add.")
        special = {"best_case_memory_bytes": max, "streaming_memory_bytes": max, "measured": min}
        totals: dict[str, Any] = {}
        for name in (each.name for each in dataclasses.fields(self) if each.name != "hardware"):
            a, b = getattr(self, name), getattr(other, name)
            totals[name] = special[name](a, b) if name in special else a + b
        return Cost(hardware=self.hardware, **totals)

    def __str__(self) -> str:
        lines = [
            f"{format_seconds(self.time_s)} on {self.hardware.name} "
            f"({'measured' if self.measured else 'estimated'}): {self.flops:.3g} FLOPs, "
            f"{format_bytes(self.bytes_accessed)} moved",
            f"{format_bytes(self.peak_memory_bytes)} at the peak, of "
            f"{format_bytes(self.hardware.memory_bytes)}{'' if self.fits else ': it does not fit'}",
            "Dearest operations:",
        ]
        for op in sorted(self.ops, key=lambda op: -op.time_s)[:5]:
            what = f"{op.primitive} {' '.join(map(str, op.outputs[:1]))}"
            lines.append(f"  {format_seconds(op.time_s):>9}  {what}{_at(op)}")
        lines.append("Largest at the peak:")
        for buffer in self.alive_at_peak[:5]:
            lines.append(
                f"  {format_bytes(buffer.bytes):>9}  {buffer.name} {buffer.array}{_at(buffer)}"
            )
        return "\n".join(map(printable, [*lines, *(f"Not known: {u}" for u in self.unknowns)]))


def _at(record: Op | Buffer) -> str:
    return f"  {record.file}:{record.line}" if record.file else ""
