"""Numbers the distinct operations of a trace, and describes those that XLA compiled."""

from collections.abc import Callable, Iterable

import numpy as np

from oarlock.profiler.analysis._program_index import InstructionId, ProgramIndex
from oarlock.profiler.analysis.sites import (
    CONTROL_FLOW,
    COPY,
    COPY_OPCODES,
    Site,
    category_in_scope,
    category_of_kernel,
    category_of_opcode,
)
from oarlock.profiler.formats.trace import Ints, Label, Trace, Track


class SiteIndex:
    """Collects a trace's sites, each under the index that its runs refer to."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._indices: dict[Site, int] = {}
        self._programs = ProgramIndex(trace)
        self._sites_in_programs: dict[InstructionId, Site | None] = {}

    @property
    def sites(self) -> list[Site]:
        return list(self._indices)

    def add(self, site: Site) -> int:
        """Returns the site's index. An equal site that was added before keeps its own."""
        return self._indices.setdefault(site, len(self._indices))

    def add_labels(self, tracks: Iterable[Track], describe: Callable[[Label], Site]) -> Ints:
        """Adds a site for each label that occurs in some tracks.

        Returns:
            For each of the trace's labels, the index of its site, or -1 if it does not occur.
        """
        site_of_label = np.full(len(self._trace.labels), -1)
        for track in tracks:
            new_labels = np.unique(track.label[site_of_label[track.label] < 0])
            for label in new_labels.tolist():
                site_of_label[label] = self.add(describe(self._trace.labels[label]))
        return site_of_label

    def describe_instruction(self, label: Label) -> Site:
        """Describes an HLO instruction's event: from its program if possible, or from its stats."""
        instruction = InstructionId.of(label)
        if instruction not in self._sites_in_programs:
            self._sites_in_programs[instruction] = self._programs.site(instruction)
        site = self._sites_in_programs[instruction]
        if site is None:
            site = _describe_from_stats(label, instruction)
        if site.category == CONTROL_FLOW:
            # The operations within it carry the work.
            return site._replace(flops=0, bytes=0)
        return _with_stated_work(site, label)


def _describe_from_stats(label: Label, instruction: InstructionId) -> Site:
    """What an event says of its own instruction, as in a Chrome trace, which has no programs."""
    # "tf_op" is TensorFlow's "name:type", which JAX writes with an empty type.
    scope = label.text("name") or (label.text("tf_op") or "").rpartition(":")[0]
    # A name without a slash is that of an argument, and not a place in the program.
    if "/" not in scope:
        scope = ""
    stated_category = label.text("hlo_category")
    # An instruction is named after its opcode, and a fusion of one as "wrapped_" and that.
    opcode = instruction.name.partition(".")[0]
    category = category_of_opcode(stated_category or opcode)
    if opcode.removeprefix("wrapped_") in COPY_OPCODES:
        category = COPY
    elif category == "other":
        category = category_of_kernel(f"{stated_category} {instruction.name} {label.name}", scope)
    return Site(
        instruction.name,
        # Oarlock's own Chrome traces give the category as "cat".
        category=label.text("cat") or category_in_scope(category, scope),
        program=instruction.program,
        program_id=instruction.program_id,
        scope=scope or None,
        source=label.text("source"),
        undonated_argument=label.text("undonated_argument"),
    )


def _with_stated_work(site: Site, label: Label) -> Site:
    """Prefers the counts that a TPU's compiler states, because they allow for its layouts."""
    flops = label.integer("model_flops") or label.integer("flops")
    bytes_accessed = label.integer("bytes_accessed")
    return site._replace(
        flops=site.flops if flops is None else flops,
        bytes=site.bytes if bytes_accessed is None else bytes_accessed,
    )
