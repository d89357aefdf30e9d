"""Recognises the copies in a compiled program, and those that donating an argument would avoid.

A jitted function may not write to an argument unless it is donated. So to update one in place, as
a step does with its tables, XLA first copies the whole of it, in every call.
"""

import collections
import re
from collections.abc import Sequence

from google.protobuf.message import Message

from oarlock.profiler.analysis.sites import COPY_OPCODES
from oarlock.profiler.formats.hlo import Instruction, Module

#: JAX names a parameter by its path in the function's arguments, such as "state.tables[0]". The
#: beginning names the argument that would be donated.
_ARGUMENT_NAME = re.compile(r"args\[\d+\]|\w+")


def is_copy(parts: Sequence[Instruction]) -> bool:
    """Whether an instruction, or a fusion with these parts, does nothing but copy arrays."""
    opcodes = {part.opcode for part in parts} - {"parameter", "tuple"}
    return bool(opcodes) and opcodes <= COPY_OPCODES


class Donations:
    """Knows which of a program's arguments are not donated, although they could be.

    Args:
        module: The program.
        entry: The instructions of its entry computation.
    """

    def __init__(self, module: Module, entry: Sequence[Instruction]) -> None:
        donated_numbers = module.donated_parameters
        # XLA can use a donated array only for a result of the same type that has no other donor.
        results = collections.Counter(module.result_of(entry).outputs)
        undonated = []
        for parameter in entry:
            if parameter.opcode != "parameter":
                continue
            if parameter.proto.parameter_number in donated_numbers:
                results.subtract(parameter.outputs)
            else:
                undonated.append(parameter)
        self._could_be_donated = {
            parameter
            for parameter in undonated
            if all(results[array] > 0 for array in parameter.outputs)
        }

    def argument_to_donate(self, copy: Instruction) -> str | None:
        """The name of the argument whose donation would make a copy needless, if there is one."""
        # A copy in the background has two halves, and the first has the operand.
        start = copy.operands[0] if copy.opcode == "copy-done" else copy
        for operand in start.operands:
            # A copy into another layout or another kind of memory would be made in any case.
            if operand.proto.shape not in _result_shapes(start):
                continue
            source = operand
            while source.opcode == "bitcast":
                source = source.operands[0]
            if source in self._could_be_donated:
                name = _ARGUMENT_NAME.match(source.op_name)
                return name[0] if name else source.name
        return None


def _result_shapes(copy: Instruction) -> Sequence[Message]:
    """The Shape messages of the arrays that a copy makes, which include their layouts."""
    shape = copy.proto.shape
    if copy.opcode == "copy-start":
        # Its result also has the source and a handle for the transfer.
        return shape.tuple_shapes[:1]
    return list(shape.tuple_shapes) or [shape]
