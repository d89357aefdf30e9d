"""Finds the compiled program that an event's instruction belongs to, among those in a trace.

An event names its program and gives its id, and usually the id is enough. But a program that JAX
loads from its compilation cache is stored under a new id, while its events keep the id from the
process that compiled it. That id may be unknown here, or be another program's. So a program is
matched by its name, and among namesakes by the instructions that it has.
"""

import collections
import functools
from typing import NamedTuple

from google.protobuf.message import DecodeError

from oarlock.profiler.analysis._programs import Program
from oarlock.profiler.analysis.sites import Site
from oarlock.profiler.formats.trace import Label, Trace

#: What reading a program may raise if it is damaged, or comes from a later XLA.
_UNREADABLE = DecodeError, LookupError, RecursionError, TypeError, ValueError


class InstructionId(NamedTuple):
    """Which HLO instruction an event belongs to. A TPU's events do not name their program."""

    program_id: str | None
    program: str | None
    name: str

    @staticmethod
    def of(label: Label) -> "InstructionId":
        name = label.text("hlo_op") or label.name
        return InstructionId(label.text("program_id"), label.text("hlo_module"), name)


class ProgramIndex:
    """A trace's programs, each of which is opened only when an event may belong to it."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        #: By the id that it is stored under. One that is unreadable is None.
        self._opened: dict[str, Program | None] = {}
        self._matches_by_id: dict[str, bool] = {}

    def site(self, instruction: InstructionId) -> Site | None:
        """Describes an instruction from its program. It returns None if that cannot be told."""
        found = [self._site_in(key, instruction) for key in self._candidates(instruction)]
        sites = [site for site in found if site is not None]
        if len(set(sites)) > 1:
            # The programs may be one function, compiled for different shapes.
            sites = [site._replace(flops=None, bytes=None, shape=None) for site in sites]
        return sites[0] if len(set(sites)) == 1 else None

    def _candidates(self, instruction: InstructionId) -> list[str]:
        """The ids of the stored programs that fit an instruction best."""
        program_id, program_name, name = instruction
        stored = self._trace.programs
        if not stored:
            return []
        if program_id is not None and program_id in stored:
            is_named_so = program_name == stored[program_id].name
            if program_name is None or (is_named_so and self._is_matched_by_id(program_id)):
                return [program_id]

        seen = self._instructions_seen[program_id, program_name]
        # A program fits better the more of those it has, and then if it has the right id.
        fits = {}
        for key, candidate in stored.items():
            if candidate.name != program_name or self._is_matched_by_id(key):
                continue
            names = self._instruction_names(key)
            if name in names:
                fits[key] = len(seen & names), key == program_id
        return [key for key, fit in fits.items() if fit == max(fits.values())]

    def _is_matched_by_id(self, key: str) -> bool:
        """Whether events have a stored program's id and name, and it has their instructions."""
        if key not in self._matches_by_id:
            seen = self._instructions_seen[key, self._trace.programs[key].name]
            self._matches_by_id[key] = bool(seen) and seen <= self._instruction_names(key)
        return self._matches_by_id[key]

    @functools.cached_property
    def _instructions_seen(self) -> dict[tuple[str | None, str | None], set[str]]:
        """The names of the instructions that have events, by the id and the name of the program."""
        seen = collections.defaultdict(set)
        for label in self._trace.labels:
            if "hlo_op" in label.stats:
                instruction = InstructionId.of(label)
                seen[instruction.program_id, instruction.program].add(instruction.name)
        return seen

    def _instruction_names(self, key: str) -> set[str]:
        program = self._open(key)
        return set() if program is None else program.instruction_names

    def _site_in(self, key: str, instruction: InstructionId) -> Site | None:
        program = self._open(key)
        if program is None:
            return None
        try:
            return program.site(instruction.name, instruction.program_id)
        except _UNREADABLE:
            self._note_unreadable(key)
            return None

    def _open(self, key: str) -> Program | None:
        if key not in self._opened:
            try:
                self._opened[key] = Program(self._trace.programs[key].serialized)
            except _UNREADABLE:
                self._opened[key] = None
                self._note_unreadable(key)
        return self._opened[key]

    def _note_unreadable(self, key: str) -> None:
        self._trace.notes.append(f"Part of the HLO of program {key} is unreadable.")
