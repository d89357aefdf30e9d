"""Reads the compiled programs in XLA's profiles, which are modules of optimized HLO.

A module is a set of computations, and a computation is a graph of instructions. The entry
computation is the program itself. The others are the bodies of its loops, branches and fusions.
"""

import functools
from collections.abc import Sequence

from google.protobuf.message import Message

from oarlock.cost.rules import Tensor, kind_of
from oarlock.profiler.formats.protos import messages, text

#: The names of XLA's `PrimitiveType` values. The others in use are kinds of 8-bit float.
_DTYPES = {
    1: "pred",
    2: "s8",
    3: "s16",
    4: "s32",
    5: "s64",
    6: "u8",
    7: "u16",
    8: "u32",
    9: "u64",
    10: "f16",
    11: "f32",
    12: "f64",
    14: "opaque",
    15: "c64",
    16: "bf16",
    17: "token",
    18: "c128",
    21: "s4",
    22: "u4",
    26: "s2",
    27: "u2",
    30: "s1",
    31: "u1",
    32: "f4",
}
_TUPLE_TYPE = 13
#: In a damaged file, the frames of a stack could form a cycle.
_MAX_FRAMES = 200


class Instruction:
    """A node of a computation's graph.

    Attributes:
        proto: Its HloInstruction message.
        opcode: Such as "dot" or "fusion".
        kind: The cost model's class for that opcode, such as "matmul".
        operands: The instructions whose results it takes.
        users: The instructions that take its result.
        fused: A fusion's own instructions, once `Module.unfuse` has read them.
    """

    def __init__(self, proto: Message) -> None:
        self.proto = proto
        self.opcode = text(proto.opcode)
        self.kind = kind_of(self.opcode)
        self.operands: list[Instruction] = []
        self.users: list[Instruction] = []
        self.fused: Sequence[Instruction] = ()

    @property
    def name(self) -> str:
        """The compiler's name for it, such as "fusion.3"."""
        return text(self.proto.name)

    @property
    def op_name(self) -> str:
        """The framework's name for it, such as "jit(step)/mlp/dot_general". It may be empty."""
        return text(self.proto.metadata.op_name)

    @property
    def custom_call_target(self) -> str:
        return text(self.proto.custom_call_target)

    @property
    def inputs(self) -> list[Tensor]:
        """The arrays of all its operands, with tuples flattened."""
        return [tensor for operand in self.operands for tensor in operand.outputs]

    @functools.cached_property
    def outputs(self) -> list[Tensor]:
        """The arrays of its result, with tuples flattened."""
        return _tensors(self.proto.shape)

    @property
    def size(self) -> int:
        """The number of elements in its result."""
        return sum(tensor.size for tensor in self.outputs)


class Module:
    """One compiled program. A computation is turned into instructions only when it is asked for.

    Attributes:
        name: Such as "jit_step".
        entry_id: The id of the entry computation.
    """

    def __init__(self, serialized: bytes) -> None:
        self._proto = messages.HloProto.FromString(serialized).module
        self._computations = {proto.id: proto for proto in self._proto.computations}
        self.name = text(self._proto.name)
        self.entry_id: int = self._proto.entry_computation_id

    @property
    def donated_parameters(self) -> set[int]:
        """The numbers of the entry computation's parameters whose memory the program may reuse."""
        entries = [*self._proto.input_output_alias.entries, *self._proto.buffer_donor.entries]
        return {entry.parameter_number for entry in entries}

    def result_of(self, entry: Sequence[Instruction]) -> Instruction:
        """Picks the instruction that gives the program's result from the entry computation's."""
        root_id = self._computations[self.entry_id].root_id
        return next((each for each in entry if each.proto.id == root_id), entry[-1])

    def instructions(self, computation_id: int) -> list[Instruction]:
        """A computation's instructions, each after its operands."""
        protos = self._computations[computation_id].instructions
        by_id = {proto.id: Instruction(proto) for proto in protos}
        for instruction in by_id.values():
            instruction.operands = [by_id[key] for key in instruction.proto.operand_ids]
            for operand in instruction.operands:
                operand.users.append(instruction)
        return list(by_id.values())

    def unfuse(self, instruction: Instruction) -> list[Instruction]:
        """The instructions in a fusion and in its nested fusions, from the last to the first.

        It also fills in `fused`. Any other instruction is returned alone.
        """
        if instruction.opcode != "fusion":
            return [instruction]
        instruction.fused = self.instructions(instruction.proto.called_computation_ids[0])
        return [part for inner in reversed(instruction.fused) for part in self.unfuse(inner)]

    def stack(self, frame_id: int) -> list[str]:
        """The "file:line" of a stack frame and of each of its callers, from the innermost out."""
        index = self._proto.stack_frame_index
        lines: list[str] = []
        # Ids count from 1, and 0 ends the stack.
        while 0 < frame_id <= len(index.stack_frames) and len(lines) < _MAX_FRAMES:
            frame = index.stack_frames[frame_id - 1]
            location = index.file_locations[frame.file_location_id - 1]
            lines.append(f"{text(index.file_names[location.file_name_id - 1])}:{location.line}")
            frame_id = frame.parent_frame_id
        return lines


def _tensors(shape: Message) -> list[Tensor]:
    if shape.element_type == _TUPLE_TYPE:
        return [tensor for element in shape.tuple_shapes for tensor in _tensors(element)]
    return [Tensor(tuple(shape.dimensions), _DTYPES.get(shape.element_type, "f8"))]
