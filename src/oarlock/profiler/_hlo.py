"""Explains a program's operations from its optimized HLO."""

import collections
from collections.abc import Iterator

from oarlock.cost.rules import kind_of
from oarlock.profiler import _sites
from oarlock.profiler._sites import Site
from oarlock.profiler._wire import messages, text
from oarlock.profiler._work import Instruction, work_of

_CONTAINERS = "while", "conditional", "call"
#: Which instruction speaks for a fusion: what an element costs, roughly, by kind or opcode.
_WEIGHTS = {"transcendental": 16, "gather": 8, "scatter": 16, "sort": 4, "reduction": 2}
_WEIGHTS |= {"dynamic-slice": 1, "dynamic-update-slice": 1}
_CATEGORIES = {
    "transcendental": "elementwise",
    "window": "reduction",
    "movement": "data movement",
    "free": "data movement",
    "unknown": "other",
}
#: How many instructions to search for the line that a compiler's own instruction serves.
_NEIGHBOURS = 64
_MAX_FRAMES = 200


def category_of(opcode: str) -> str:
    if opcode in _CONTAINERS:
        return _sites.CONTROL_FLOW
    if opcode == "infeed":
        return _sites.INFEED
    if opcode.startswith("dynamic-"):
        return "data movement"
    kind = kind_of(opcode.removesuffix("-start").removesuffix("-done"))
    return _CATEGORIES.get(kind, kind)


class Program:
    """Reads a computation only once one of its instructions is asked for."""

    def __init__(self, program_id: str, data: bytes) -> None:
        module = messages.HloProto.FromString(data).module
        self._id, self._name, self._index = program_id, text(module.name), module.stack_frame_index
        self._protos = {computation.id: computation for computation in module.computations}
        self._lines: dict[int, str | None] = {}
        #: By name: an instruction that can run on its own, and the control flow around it.
        self._found: dict[str, tuple[Instruction, tuple[Instruction, ...]]] = {}
        waiting: list[tuple[int, tuple[Instruction, ...]]] = [(module.entry_computation_id, ())]
        seen = set()
        while waiting:
            computation, around = waiting.pop()
            seen.add(computation)
            for instruction in self._read(computation):
                self._found[text(instruction.proto.name)] = instruction, around
                if instruction.opcode in (*_CONTAINERS, "async-start"):
                    called = set(instruction.proto.called_computation_ids) - seen
                    waiting += [(inner, (*around, instruction)) for inner in sorted(called)]

    def site(self, name: str) -> Site | None:
        if name not in self._found:
            return None
        instruction, around = self._found[name]
        parts = sorted(self._parts(instruction), key=_weight, reverse=True)
        main = parts[0]
        nearby = [*parts, instruction], _neighbours(instruction), reversed(around)
        origin, is_inferred = next(
            ((i, n > 0) for n, group in enumerate(nearby) for i in group if self._has_origin(i)),
            (None, False),
        )
        scope = text(origin.proto.metadata.op_name).partition(";")[0] if origin else ""
        if scope and is_inferred:
            scope = f"{scope.rpartition('/')[0] or scope}/{main.opcode}"
        category = category_of(main.opcode)
        if main.opcode == "custom-call":
            category = _sites.category_of_kernel(main.target, None)
        elif main.opcode.startswith("async-"):
            category = category_of(name.partition(".")[0])
        flops, moved = (0, 0) if instruction.opcode in _CONTAINERS else work_of(instruction)
        shapes = (f"{t.dtype}[{','.join(map(str, t.shape))}]" for t in instruction.outputs[:4])
        return Site(
            name,
            _sites.in_scope(category, scope),
            self._name,
            self._id,
            scope or None,
            self._source(origin) if origin else None,
            is_inferred,
            flops,
            moved,
            dtype=next((tensor.dtype for tensor in main.inputs), "f32"),
            shape=", ".join(shapes) + (", ..." if len(instruction.outputs) > 4 else ""),
            loops=sum(outer.opcode == "while" for outer in around),
            depth=len(around),
        )

    def _read(self, computation: int) -> list[Instruction]:
        by_id = {proto.id: Instruction(proto) for proto in self._protos[computation].instructions}
        for instruction in by_id.values():
            instruction.operands = [by_id[key] for key in instruction.proto.operand_ids]
            for operand in instruction.operands:
                operand.users.append(instruction)
        return list(by_id.values())

    def _parts(self, instruction: Instruction) -> list[Instruction]:
        """What a fusion is made of, the last first, or else the instruction itself."""
        if instruction.opcode != "fusion":
            return [instruction]
        instruction.fused = self._read(instruction.proto.called_computation_ids[0])
        return [part for inner in reversed(instruction.fused) for part in self._parts(inner)]

    def _has_origin(self, instruction: Instruction) -> bool:
        # An argument's name, which a copy of it inherits, is no place in the program.
        is_placed = b"/" in instruction.proto.metadata.op_name or self._source(instruction)
        return bool(is_placed) and instruction.opcode not in ("parameter", "constant")

    def _source(self, instruction: Instruction) -> str | None:
        metadata = instruction.proto.metadata
        if frame := metadata.stack_frame_id:
            if frame not in self._lines:
                self._lines[frame] = _sites.users_line(self._frames(frame))
            if self._lines[frame]:
                return self._lines[frame]
        file = text(metadata.source_file)
        return f"{file}:{metadata.source_line}" if file else None

    def _frames(self, number: int) -> list[str]:
        index, frames = self._index, list[str]()
        while 0 < number <= len(index.stack_frames) and len(frames) < _MAX_FRAMES:
            frame = index.stack_frames[number - 1]
            location = index.file_locations[frame.file_location_id - 1]
            frames.append(f"{text(index.file_names[location.file_name_id - 1])}:{location.line}")
            number = frame.parent_frame_id
        return frames


def _weight(instruction: Instruction) -> tuple[bool, int]:
    if instruction.kind == "free":
        return False, -1
    flops = work_of(instruction)[0]
    if instruction.kind == "scatter":
        flops = sum(tensor.size for tensor in instruction.inputs[1:])
    elements = flops or instruction.size // 2
    is_product = instruction.kind in ("matmul", "convolution")
    return is_product, elements * _WEIGHTS.get(
        instruction.opcode, _WEIGHTS.get(instruction.kind, 1)
    )


def _neighbours(instruction: Instruction) -> Iterator[Instruction]:
    """What uses its result, the nearest first, and then what it is made from."""
    for side in ("users", "operands"):
        waiting = collections.deque(getattr(instruction, side)[:_NEIGHBOURS])
        for _ in range(_NEIGHBOURS):
            if waiting:
                yield (nearest := waiting.popleft())
                waiting.extend(getattr(nearest, side)[:_NEIGHBOURS])
