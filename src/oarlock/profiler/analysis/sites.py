"""What is known of an operation apart from its times, and how it is named and categorised.

A site is an operation at one place in a program, as a call site is for a function. Every run of
that operation refers to the same `Site`.
"""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from oarlock.cost.rules import kind_of

#: A program's id and its name.
ProgramKey: TypeAlias = tuple[str | None, str | None]

CONTROL_FLOW = "control flow"
COLLECTIVE = "collective"
INFEED = "infeed"
COPY = "copy"
#: The categories that run on a device's matrix units.
MATRIX_PRODUCTS = "matmul", "convolution"
#: The HLO instructions that run other computations: loops, branches and calls.
CONTROL_FLOW_OPCODES = "while", "conditional", "call"
COPY_OPCODES = frozenset({"copy", "copy-start", "copy-done"})
#: The names of a GPU's copies and fills of memory. AMD's runtime does some of them with kernels.
MEMORY_COPY_NAME = re.compile(r"(?i)mem(cpy|set)|__amd_rocclr_(copy|fill)Buffer")

#: The categories whose time is not "compute" in a breakdown, and the part that it goes to.
_PART_OF_CATEGORY = {
    "table lookup": "tables",
    "table update": "tables",
    COPY: "copies",
    COLLECTIVE: "collectives",
    INFEED: "input_wait",
}
#: The cost model's kinds of operation that have another name in a profile.
_CATEGORY_OF_KIND = {
    "transcendental": "elementwise",
    "window": "reduction",
    "movement": "data movement",
    "free": "data movement",
    "unknown": "other",
}
#: What the names of each category's kernels contain. The first pattern that is found wins.
_KERNEL_PATTERNS = {
    "convolution": r"conv(?!er)|fprop|dgrad|wgrad",
    "matmul": r"gemm|gemv|matmul|cublas|cijk_|dot_general|oarlock_dots|aten::(add|b|baddb)?mm\b",
    "sort": r"sort",
    "random": r"random|philox|distribution",
    "reduction": r"reduce|softmax|pool|norm",
    "scatter": r"scatter|index_put",
    "gather": r"gather|index_select",
    "data movement": r"copy|transpose|permute|concat|aten::cat\b",
    "elementwise": r"elementwise|eigenmeta|loop_\w*fusion",
}
#: `Embedding` opens a scope such as "lookup_item" and calls a jitted function of the same verb in
#: it. Both are required, so that a user's own scope named "update_rows" does not match.
_TABLE_SCOPE = re.compile(r"(?:^|/)(lookup|update)_.*?/jit\(_?\1\)")
_LIBRARY_FILE = re.compile(
    r"^<frozen |/(site|dist)-packages/|/lib/python[\d.]+/|/jax/_src/"
    r"|/oarlock/(_compat|embedding|optim|parallel|tracer)/"
)
#: A line of a ready model or of the trainer says more than the user's line that started training.
_MODEL_FILE = re.compile(r"/oarlock/(models|training)/")
#: The most scopes that a path has, which bounds the depth of a tree.
MAX_SCOPE_DEPTH = 32


class Site(NamedTuple):
    """An operation at one place in a program. A kernel that is launched from many has many sites.

    Attributes:
        name: The compiler's name for it, such as "fusion.3", or else the kernel's name.
        category: Such as "matmul" or "table lookup".
        program: The name of its program, such as "jit_step".
        program_id: An id that tells apart programs with the same name.
        scope: The framework's name for it, such as "jit(step)/jvp(mlp)/dot_general".
        source: The "file:line" that it came from.
        is_inferred: Whether the compiler added it, so that `scope` and `source` are a neighbour's.
        flops: The floating-point operations of one run.
        bytes: The bytes that one run reads and writes.
        dtype: HLO's name for the element type of its inputs, which sets its peak FLOP/s.
        shape: The type of its result, such as "f32[32,8]".
        loop_depth: How many loops are around it. It is None if the file does not say, or if the
            site's runs do not count the runs of its instruction.
        enclosing: The names of the loops, branches and calls around it, from the outermost in.
        undonated_argument: For a copy, the argument whose donation would make it needless.
    """

    name: str
    category: str
    program: str | None = None
    program_id: str | None = None
    scope: str | None = None
    source: str | None = None
    is_inferred: bool = False
    flops: int | None = None
    bytes: int | None = None
    dtype: str = "bf16"
    shape: str | None = None
    loop_depth: int | None = None
    enclosing: tuple[str, ...] = ()
    undonated_argument: str | None = None

    @property
    def program_key(self) -> ProgramKey:
        """Tells programs apart. Those from JAX's compilation cache may have the same id."""
        return self.program_id, self.program

    @property
    def part(self) -> str:
        """The part of a breakdown that its time goes to."""
        return _PART_OF_CATEGORY.get(self.category, "compute")

    @property
    def scope_path(self) -> list[str]:
        """The functions and named scopes around it, from the outermost in."""
        scopes = (self.scope or "").rpartition("/")[0]
        if self.program:
            # Turning "transpose(jvp(mlp))" into "mlp" puts forward and backward passes together.
            scopes = re.sub(r"\w+\(|\)", "", scopes) or self.program.removeprefix("jit_")
        return [name for name in scopes.split("/") if name][:MAX_SCOPE_DEPTH]

    def as_helper_kernel(self) -> "Site":
        """The site of a call's shorter kernels. The call's work is counted with its longest."""
        return self._replace(
            flops=None if self.flops is None else 0,
            bytes=None if self.bytes is None else 0,
            loop_depth=None,
        )


def category_of_opcode(opcode: str) -> str:
    """The category of an HLO instruction, or "other"."""
    if opcode in CONTROL_FLOW_OPCODES:
        return CONTROL_FLOW
    if opcode == "infeed":
        return INFEED
    if opcode.startswith("dynamic-"):
        return "data movement"
    kind = kind_of(opcode.removesuffix("-start").removesuffix("-done"))
    return _CATEGORY_OF_KIND.get(kind, kind)


def category_of_kernel(name: str, scope: str | None) -> str:
    """Guesses the category of a kernel or a library call from its name and its caller's."""
    return _guess_category(name, caller=(scope or "").rpartition("/")[2])


def category_in_scope(category: str, scope: str) -> str:
    """Returns "table lookup" or "table update" for an operation within one, or else `category`.

    A copy stays a copy. The compiler adds it, and its scope is only that of a neighbour.
    """
    if category in (COLLECTIVE, CONTROL_FLOW, COPY):
        return category
    table_call = _TABLE_SCOPE.search(scope)
    return f"table {table_call[1]}" if table_call else category


def has_roofline(name: str, category: str) -> bool:
    """Whether an operation's time depends on the device's arithmetic and memory alone.

    A collective waits on links, and "copy-start" or "copy-done" is only one end of a transfer that
    runs in the background.
    """
    is_asynchronous = name.partition(".")[0].endswith(("-start", "-done"))
    return category != COLLECTIVE and not is_asynchronous


def innermost_user_line(stack: Sequence[str]) -> str | None:
    """Picks a source line from a stack of "file:line", which runs from the innermost out.

    It is the first line outside the libraries, or the first of all if there is none.
    """
    for line in stack:
        if _MODEL_FILE.search(line) or not _LIBRARY_FILE.search(line):
            return line
    return stack[0] if stack else None


def shorten(name: str, width: int = 100) -> str:
    """Cuts a source line, a scope or a kernel's name to `width`, and keeps its telling part.

    That is the end of a path or a scope, and the beginning of a kernel's name. A source line always
    loses its outer folders.
    """
    is_source_line = re.search(r":\d+$", name)
    if is_source_line:
        parts = name.split("/")
        with_folder = "/".join(parts[-2:])
        limit = min(width, 40)
        fits_only_without_folder = len(parts[-1]) <= limit < len(with_folder)
        name = parts[-1] if fits_only_without_folder else with_folder
    if len(name) <= width:
        return name
    return f"…{name[1 - width :]}" if "/" in name else f"{name[: width - 1]}…"


@functools.lru_cache(4096)
def _guess_category(name: str, caller: str) -> str:
    if re.search(r"nccl|rccl", name, re.IGNORECASE):
        return COLLECTIVE
    if MEMORY_COPY_NAME.match(name):
        return COPY
    # FBGEMM, PyTorch's library for tables, has "gemm" in its name whatever a kernel does.
    words = f"{name} {caller}".lower().replace("fbgemm", "")
    if "embedding" in words:
        return "table update" if "backward" in words else "table lookup"
    for category, pattern in _KERNEL_PATTERNS.items():
        if re.search(pattern, words):
            return category
    return "other"
