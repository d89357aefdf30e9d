"""Describes a program's operations from its optimized HLO: their category, source and work.

Two things make this more than a lookup. A fusion joins instructions from many source lines, so the
costliest of them speaks for it. And an instruction that the compiler added has no source line, so
it borrows that of a neighbour.
"""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from oarlock.profiler.analysis._copies import Donations, is_copy
from oarlock.profiler.analysis._work import work_of
from oarlock.profiler.analysis.sites import (
    CONTROL_FLOW_OPCODES,
    COPY,
    MATRIX_PRODUCTS,
    Site,
    category_in_scope,
    category_of_kernel,
    category_of_opcode,
    innermost_user_line,
)
from oarlock.profiler.formats.hlo import Instruction, Module
from oarlock.profiler.formats.protos import text

#: Roughly what an element costs, relative to an addition, by opcode or else by kind.
_COST_PER_ELEMENT = {
    "transcendental": 16,
    "scatter": 16,
    "gather": 8,
    "sort": 4,
    "reduction": 2,
    "dynamic-slice": 1,
    "dynamic-update-slice": 1,
}
#: How many instructions are searched, in each direction, for a source line to borrow.
_MAX_NEIGHBOURS = 64
#: How many arrays of a tuple are shown in a site's shape.
_MAX_SHOWN_OUTPUTS = 4


class _Origin(NamedTuple):
    """Where in the user's program an instruction came from."""

    scope: str = ""
    source: str | None = None
    is_inferred: bool = False


class Program:
    """One compiled program, whose instructions can be described by name.

    Attributes:
        instruction_names: Those of the instructions that can run as operations.
    """

    def __init__(self, serialized: bytes) -> None:
        self._module = Module(serialized)
        self._line_of_frame: dict[int, str | None] = {}
        #: By name, each instruction that can run as an operation. Those in fusions cannot.
        self._instructions: dict[str, Instruction] = {}
        #: By the same names, the loops, branches and calls around each, from the outermost in.
        self._enclosing: dict[str, tuple[Instruction, ...]] = {}
        self._index_instructions()
        self.instruction_names = set(self._instructions)
        entry = [self._instructions[name] for name, around in self._enclosing.items() if not around]
        self._donations = Donations(self._module, entry)

    def site(self, name: str, program_id: str | None) -> Site | None:
        """Describes the instruction with this name, if any. The id is that of its events."""
        if name not in self._instructions:
            return None
        instruction = self._instructions[name]
        enclosing = self._enclosing[name]
        parts = sorted(self._module.unfuse(instruction), key=_rough_cost, reverse=True)
        main_part = parts[0]
        origin = self._origin(instruction, parts, enclosing)
        work = work_of(instruction)
        category = COPY if is_copy(parts) else _category(name, main_part)
        undonated = self._donations.argument_to_donate(instruction) if category == COPY else None
        return Site(
            name,
            category=category_in_scope(category, origin.scope),
            program=self._module.name,
            program_id=program_id,
            scope=origin.scope or None,
            source=origin.source,
            is_inferred=origin.is_inferred,
            flops=work.flops,
            bytes=work.bytes,
            dtype=next((tensor.dtype for tensor in main_part.inputs), "f32"),
            shape=_shape_text(instruction),
            loop_depth=[outer.opcode for outer in enclosing].count("while"),
            enclosing=tuple(outer.name for outer in enclosing),
            undonated_argument=undonated,
        )

    def _index_instructions(self) -> None:
        """Walks from the entry computation into those that loops, branches and calls run."""
        pending: list[tuple[int, tuple[Instruction, ...]]] = [(self._module.entry_id, ())]
        visited = set()
        while pending:
            computation_id, enclosing = pending.pop()
            visited.add(computation_id)
            for instruction in self._module.instructions(computation_id):
                name = instruction.name
                self._instructions[name] = instruction
                self._enclosing[name] = enclosing
                if instruction.opcode in (*CONTROL_FLOW_OPCODES, "async-start"):
                    called = set(instruction.proto.called_computation_ids) - visited
                    pending += [(inner, (*enclosing, instruction)) for inner in sorted(called)]

    def _origin(
        self,
        instruction: Instruction,
        parts: Sequence[Instruction],
        enclosing: Sequence[Instruction],
    ) -> _Origin:
        """The origin of its costliest part that has one, or else of its nearest neighbour."""
        for part in (*parts, instruction):
            if self._has_origin(part):
                return _Origin(_scope(part), self._source(part))
        neighbours = itertools.chain(
            _breadth_first(instruction, lambda each: each.users),
            _breadth_first(instruction, lambda each: each.operands),
            reversed(enclosing),
        )
        for neighbour in neighbours:
            if self._has_origin(neighbour):
                scope = _scope(neighbour)
                if scope:
                    # The last name in a scope is the neighbour's own, so the opcode replaces it.
                    scope = f"{scope.rpartition('/')[0] or scope}/{parts[0].opcode}"
                return _Origin(scope, self._source(neighbour), is_inferred=True)
        return _Origin()

    def _has_origin(self, instruction: Instruction) -> bool:
        if instruction.opcode in ("parameter", "constant"):
            return False
        # A name without a slash is an argument's, which a copy of that argument inherits.
        return "/" in instruction.op_name or self._source(instruction) is not None

    def _source(self, instruction: Instruction) -> str | None:
        """Its "file:line": from its stack, or in older programs from its own metadata."""
        metadata = instruction.proto.metadata
        frame_id = metadata.stack_frame_id
        if frame_id not in self._line_of_frame:
            self._line_of_frame[frame_id] = innermost_user_line(self._module.stack(frame_id))
        if self._line_of_frame[frame_id] is not None:
            return self._line_of_frame[frame_id]
        file = text(metadata.source_file)
        return f"{file}:{metadata.source_line}" if file else None


def _scope(instruction: Instruction) -> str:
    # Instructions that the compiler has merged have their names joined by semicolons.
    return instruction.op_name.partition(";")[0]


def _category(name: str, main_part: Instruction) -> str:
    if main_part.opcode == "custom-call":
        return category_of_kernel(main_part.custom_call_target, scope=None)
    if main_part.opcode.startswith("async-"):
        # It is named after what it wraps, as in "reduce-scatter-start.1".
        return category_of_opcode(name.partition(".")[0])
    return category_of_opcode(main_part.opcode)


def _rough_cost(instruction: Instruction) -> tuple[bool, int]:
    """A key that orders a fusion's parts by cost. A matrix product outranks everything else."""
    if instruction.kind == "free":
        return False, -1
    if instruction.kind == "scatter":
        elements = sum(tensor.size for tensor in instruction.inputs[1:])
    else:
        elements = work_of(instruction).flops or 0
    if elements == 0:
        # Moving an element counts as half an operation.
        elements = instruction.size // 2
    cost = _COST_PER_ELEMENT.get(instruction.opcode, _COST_PER_ELEMENT.get(instruction.kind, 1))
    return instruction.kind in MATRIX_PRODUCTS, elements * cost


def _breadth_first(
    start: Instruction, adjacent: Callable[[Instruction], list[Instruction]]
) -> Iterator[Instruction]:
    """The instructions that are nearest to `start` in one direction of the graph."""
    pending = collections.deque(adjacent(start)[:_MAX_NEIGHBOURS])
    for _ in range(_MAX_NEIGHBOURS):
        if not pending:
            return
        nearest = pending.popleft()
        yield nearest
        pending.extend(adjacent(nearest)[:_MAX_NEIGHBOURS])


def _shape_text(instruction: Instruction) -> str:
    """The type of its result as HLO writes it, such as "f32[32,8], s32[]"."""
    shown = instruction.outputs[:_MAX_SHOWN_OUTPUTS]
    arrays = [f"{tensor.dtype}[{','.join(map(str, tensor.shape))}]" for tensor in shown]
    if len(instruction.outputs) > len(shown):
        arrays.append("...")
    return ", ".join(arrays)
