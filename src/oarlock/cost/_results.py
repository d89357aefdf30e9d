"""What `estimate` and `measure` return, and how it is printed. Every figure is for one device."""

import dataclasses
from dataclasses import dataclass, field

from oarlock._base.checks import printable
from oarlock._base.types import JsonObject
from oarlock.cost._hardware import Hardware
from oarlock.html.numbers import format_bytes, format_seconds

_JSON_VERSION = 1
#: A printed cost lists this many operations, and as many buffers.
_LISTED = 5


@dataclass(frozen=True)
class Array:
    """The type of an operand or a result."""

    #: A symbolic size is a string, such as "batch" or "2*batch".
    shape: tuple[int | str, ...]
    dtype: str
    #: The value of a scalar that is a finite constant.
    value: float | None = None

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Op:
    """One operation. Its FLOPs, bytes and times are totals over all the times that it runs.

    Attributes:
        primitive: Its name in a jaxpr, or one such as "copy" if the compiler adds it.
        inputs: The types of its operands.
        outputs: The types of its results.
        count: How often it runs in one call of the function.
        flops: None if no rule gives them.
        bytes_accessed: What it reads from memory and writes to it. A result that is passed on
            inside a fused kernel does not count.
        compute_time_s: The time of its arithmetic.
        memory_time_s: The time of its memory traffic.
        time_s: Its time in all, which is less than the sum where those two overlap.
        kernel: A number that fused operations share. It is None for one that does no work.
        file: The source file that it came from, or "" if there is none.
        line: The line in that file. An operation of the backward pass has its forward line.
        scope: The enclosing names from `jax.named_scope`, joined by "/".
        backward: Whether it belongs to the backward pass.
    """

    primitive: str
    inputs: tuple[Array, ...]
    outputs: tuple[Array, ...]
    count: float
    flops: int | None
    bytes_accessed: int
    compute_time_s: float
    memory_time_s: float
    time_s: float
    kernel: int | None
    file: str
    line: int
    scope: str
    backward: bool


@dataclass(frozen=True)
class Buffer:
    """An array in a device's memory, with the source line that made it if there is one."""

    #: The path of an argument, or the primitive that made it.
    name: str
    array: Array
    #: This includes padding.
    bytes: int
    file: str = ""
    line: int = 0


@dataclass(frozen=True, kw_only=True)
class MissedDonation:
    """State that a function returns a new version of, and has to copy because it is not donated.

    Attributes:
        argnums: The positions of the arguments that hold the state.
        donate_argnums: What to give `jax.jit`: those positions, and any that are donated already.
        bytes: The size of the state on one device.
        largest: The name of its largest array, as in `Cost.alive_at_peak`.
        saved_time_s: How much shorter the estimate of a call is with those donations.
        saved_memory_bytes: How much lower the estimate of the peak is with them.
    """

    argnums: tuple[int, ...]
    donate_argnums: tuple[int, ...]
    bytes: int
    largest: str
    saved_time_s: float
    saved_memory_bytes: int

    def __str__(self) -> str:
        arguments = " and ".join(f"argument {argnum}" for argnum in self.argnums)
        donated = self.donate_argnums[0] if len(self.donate_argnums) == 1 else self.donate_argnums
        savings = []
        if self.saved_time_s:
            savings.append(format_seconds(self.saved_time_s))
        if self.saved_memory_bytes:
            savings.append(f"{format_bytes(self.saved_memory_bytes)} at the peak")
        return (
            f"Every call makes a new copy of {format_bytes(self.bytes)} of {arguments}. "
            f"Unless the old values are used again, give jax.jit donate_argnums={donated}, "
            f"which saves {' and '.join(savings)}."
        )


@dataclass(frozen=True, kw_only=True)
class Cost:
    """What one call of a function costs each device. `print(cost)` shows a summary.

    Attributes:
        hardware: One of the devices.
        flops: A multiply-add counts as 2. Integer arithmetic takes time, but is counted here only
            in matrix products.
        bytes_accessed: What is read from memory and written to it, after fusion.
        time_s: The time of the call. On an accelerator, compute time and memory time overlap.
        compute_time_s: The time of the arithmetic and of launching kernels.
        memory_time_s: The time of the memory traffic.
        exchange_time_s: The time of the collectives.
        peak_memory_bytes: Arguments, results and temporaries at the fullest moment, given what is
            donated.
        worst_case_memory_bytes: The memory that it would take if nothing were freed or fused.
        best_case_memory_bytes: The most that any one kernel reads and writes.
        streaming_memory_bytes: The same, without each kernel's largest input.
        alive_at_peak: The buffers that make up the estimated peak, the largest first.
        ops: Every operation, with its shapes, trip count, costs and source line.
        unknowns: What had to be guessed or left out, as sentences.
        missed_donations: If the function updates large state that is not donated, a record of the
            copy and of what donating would save. The figures above include the copy.
        measured: Whether `time_s` is from runs, and `peak_memory_bytes` from the compiler.
    """

    hardware: Hardware
    flops: int
    bytes_accessed: int
    time_s: float
    compute_time_s: float
    memory_time_s: float
    exchange_time_s: float
    peak_memory_bytes: int
    worst_case_memory_bytes: int
    best_case_memory_bytes: int
    streaming_memory_bytes: int
    alive_at_peak: tuple[Buffer, ...] = field(repr=False)
    ops: tuple[Op, ...] = field(repr=False)
    unknowns: tuple[str, ...] = ()
    missed_donations: tuple[MissedDonation, ...] = ()
    measured: bool = False

    @property
    def inaccurate(self) -> bool:
        """Whether anything had to be guessed. `unknowns` says what."""
        return bool(self.unknowns)

    @property
    def fits(self) -> bool:
        """Whether the peak is within the device's memory."""
        return self.peak_memory_bytes <= self.hardware.memory_bytes

    def to_dict(self) -> JsonObject:
        """Returns the fields, `inaccurate` and `fits`, in a form that `json.dump` takes."""
        return {
            "version": _JSON_VERSION,
            "inaccurate": self.inaccurate,
            "fits": self.fits,
            **dataclasses.asdict(self),
        }

    def __add__(self, other: "Cost") -> "Cost":
        """Returns the cost of calling two functions in turn, if all of their arrays are kept.

        Raises:
            ValueError: If the two costs are for different hardware.
        """
        if not isinstance(other, Cost):
            return NotImplemented
        if other.hardware != self.hardware:
            raise ValueError(f"Costs on {self.hardware.name} and {other.hardware.name} do not add.")
        return Cost(
            hardware=self.hardware,
            flops=self.flops + other.flops,
            bytes_accessed=self.bytes_accessed + other.bytes_accessed,
            time_s=self.time_s + other.time_s,
            compute_time_s=self.compute_time_s + other.compute_time_s,
            memory_time_s=self.memory_time_s + other.memory_time_s,
            exchange_time_s=self.exchange_time_s + other.exchange_time_s,
            peak_memory_bytes=self.peak_memory_bytes + other.peak_memory_bytes,
            worst_case_memory_bytes=self.worst_case_memory_bytes + other.worst_case_memory_bytes,
            best_case_memory_bytes=max(self.best_case_memory_bytes, other.best_case_memory_bytes),
            streaming_memory_bytes=max(self.streaming_memory_bytes, other.streaming_memory_bytes),
            alive_at_peak=self.alive_at_peak + other.alive_at_peak,
            ops=self.ops + other.ops,
            unknowns=self.unknowns + other.unknowns,
            missed_donations=self.missed_donations + other.missed_donations,
            measured=self.measured and other.measured,
        )

    def __str__(self) -> str:
        method = "measured" if self.measured else "estimated"
        verdict = "" if self.fits else ": it does not fit"
        slowest = sorted(self.ops, key=lambda op: op.time_s, reverse=True)
        lines = [
            f"{format_seconds(self.time_s)} on {self.hardware.name} ({method}): "
            f"{self.flops:.3g} FLOPs, {format_bytes(self.bytes_accessed)} moved",
            f"{format_bytes(self.peak_memory_bytes)} at the peak, of "
            f"{format_bytes(self.hardware.memory_bytes)}{verdict}",
            "Slowest operations:",
            *map(_op_line, slowest[:_LISTED]),
            "Largest at the peak:",
            *map(_buffer_line, self.alive_at_peak[:_LISTED]),
            *(f"Not donated: {missed}" for missed in self.missed_donations),
            *(f"Not known: {unknown}" for unknown in self.unknowns),
        ]
        return "\n".join(map(printable, lines))


def _op_line(op: Op) -> str:
    result = op.outputs[0] if op.outputs else ""
    return f"  {format_seconds(op.time_s):>9}  {op.primitive} {result}{_source(op)}"


def _buffer_line(buffer: Buffer) -> str:
    return f"  {format_bytes(buffer.bytes):>9}  {buffer.name} {buffer.array}{_source(buffer)}"


def _source(record: Op | Buffer) -> str:
    return f"  {record.file}:{record.line}" if record.file else ""
