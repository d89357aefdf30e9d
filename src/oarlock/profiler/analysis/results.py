"""The records that a profile is made of.

Times are in microseconds. A figure that the file does not give is None, and never zero. The names
of the fields are also the keys of the JSON report.
"""

from dataclasses import dataclass

from oarlock._base.types import Json

#: The "version" in the JSON form of a profile or a diff. A new key does not change it.
JSON_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Group:
    """Operations that have something in common, summed over all of their runs on all devices.

    Attributes:
        name: What they have in common, such as a source line.
        category: The category that takes most of their time, such as "matmul".
        occurrences: How many times they ran.
        total_time_us: Their self time, and that of the other operations within them, such as a
            loop's body. A body counts once, even if the group has both it and its loop.
        self_time_us: Their time, without that of operations within them.
        share: Their part of the self time of all operations, from 0 to 1.
        time_per_step_us: Their self time in an average step. It is None if there are no steps.
        flops: Their floating-point operations. It is None unless it is known for all of them.
        bytes_accessed: The bytes that they read and wrote, on the same condition.
        roofline_share: The least time in which the hardware could do that work, divided by the
            self time.
    """

    name: str
    category: str
    occurrences: int
    total_time_us: float
    self_time_us: float
    share: float
    time_per_step_us: float | None
    flops: int | None
    bytes_accessed: int | None
    roofline_share: float | None


@dataclass(frozen=True, kw_only=True)
class Op(Group):
    """A compiled instruction of one program, or a kernel if the file has no programs.

    Attributes:
        program: The program's name, such as "jit_step".
        program_id: An id that tells apart programs with the same name.
        part: Its part of a `Breakdown`: "compute", "tables", "copies", "collectives" or
            "input_wait".
        scope: The framework's name for it, such as "jit(step)/jvp(mlp)/dot_general".
        source: The innermost "file:line" outside the installed libraries.
        is_inferred: Whether the compiler added it, so that `scope` and `source` are a neighbour's.
        shape: The type of its result, such as "f32[32,8]".
        bound: Which of the hardware's limits it is nearer to: "compute" or "memory".
        cumulative_share: The sum of its share and the shares of all costlier operations.
        undonated_argument: If it copies an argument only because that is not donated, its name.
    """

    program: str | None
    program_id: str | None
    part: str
    scope: str | None
    source: str | None
    is_inferred: bool
    shape: str | None
    bound: str | None
    cumulative_share: float
    undonated_argument: str | None


@dataclass(frozen=True, kw_only=True)
class Node(Group):
    """A branch of a tree of operations. Its figures include those of its `children`."""

    children: tuple["Node", ...]


@dataclass(frozen=True, kw_only=True)
class Breakdown:
    """What some time on the clock went to, averaged over the devices.

    Attributes:
        time_us: The whole time, which is the sum of the other fields.
        compute_us: Operations that belong to no other part.
        tables_us: Lookups and updates of embedding tables.
        copies_us: Copies of arrays, and a GPU's transfers and fills, that computing does not hide.
        collectives_us: Communication between devices that computing does not hide.
        input_wait_us: Waiting for a batch. It is None if the profile marks no such waits.
        compilation_us: Waiting for the compiler. It is None if the profile does not record that.
        idle_us: The rest.
    """

    time_us: float
    compute_us: float
    tables_us: float
    copies_us: float
    collectives_us: float
    input_wait_us: float | None
    compilation_us: float | None
    idle_us: float

    @property
    def parts(self) -> dict[str, float | None]:
        """The times that add up to `time_us`, by their names in a report."""
        return {
            "compute": self.compute_us,
            "tables": self.tables_us,
            "copies": self.copies_us,
            "collectives": self.collectives_us,
            "input wait": self.input_wait_us,
            "compilation": self.compilation_us,
            "idle": self.idle_us,
        }


@dataclass(frozen=True, kw_only=True)
class Step(Breakdown):
    """One training step, or the average of several that ran in one call.

    Attributes:
        number: The number that the program gave the first of them, if it marked its steps.
        count: How many they are.
        start_us: When the first began, from the start of the profile.
    """

    number: int | None
    count: int
    start_us: float


@dataclass(frozen=True, kw_only=True)
class Peaks:
    """One device's limits, which make its roofline.

    Attributes:
        name: The hardware's name.
        flops_per_s: Its peak rate for the element type of the profile's costliest matrix product.
        memory_bytes_per_s: Its memory bandwidth.
    """

    name: str
    flops_per_s: float
    memory_bytes_per_s: float


@dataclass(frozen=True, kw_only=True)
class Change:
    """The time of an operation, or of a part of the breakdown, in two profiles.

    An operation that one profile lacks took no time there. A part may be unknown in either.

    Attributes:
        name: The operation's scope, or the part's name.
        source: The operation's "file:line", in the later profile if it is in both.
        before_us: Its time in the earlier profile.
        after_us: Its time in the later one.
        change_us: The difference, which is positive if it got slower.
    """

    name: str
    source: str | None = None
    before_us: float | None
    after_us: float | None
    change_us: float | None


_RECORDS = Group, Breakdown, Peaks, Change


def to_json(value: object) -> Json:
    """A record, a tuple of records or a plain value, in the form that `json.dumps` takes.

    `dataclasses.asdict` would do the same, but its deep copies are slow.
    """
    if isinstance(value, Node):
        return vars(value) | {"children": list(map(to_json, value.children))}
    if isinstance(value, tuple):
        return list(map(to_json, value))
    if isinstance(value, _RECORDS):
        return dict(vars(value))
    return value
