"""The FLOPs and bytes of HLO instructions, by the cost model's rules."""

import functools
import json
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from oarlock.cost.rules import Tensor, kind_of, work
from oarlock.profiler._wire import text

#: XLA's `PrimitiveType`s. The 8-bit floats, which are all the rest in use, differ only in name.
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
_TUPLE = 13


class Instruction:
    """An `HloInstructionProto`, joined to those around it."""

    def __init__(self, proto: Any) -> None:
        self.proto, self.opcode = proto, text(proto.opcode)
        self.kind = kind_of(self.opcode)
        self.operands: list[Instruction] = []
        self.users: list[Instruction] = []
        #: A fusion's instructions.
        self.fused: Sequence[Instruction] = ()

    @property
    def inputs(self) -> list[Tensor]:
        return [tensor for operand in self.operands for tensor in operand.outputs]

    @functools.cached_property
    def outputs(self) -> list[Tensor]:
        return _tensors(self.proto.shape)

    @property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.outputs)

    @property
    def target(self) -> str:
        return text(self.proto.custom_call_target)


def work_of(instruction: Instruction) -> tuple[int | None, int | None]:
    """The FLOPs and bytes of one run."""
    if instruction.opcode == "fusion":
        needed = _needed(instruction)
        flops = [(work_of(inner)[0], share) for inner, share in needed.items()]
        known = [round(count * share) for count, share in flops if count is not None]
        return sum(known) if len(known) == len(flops) else None, _fusion_bytes(instruction, needed)
    if instruction.opcode == "custom-call":
        if instruction.target.startswith("oarlock_dots"):
            name = instruction.target.replace("oarlock", "pairwise")
            return work(name, instruction.inputs, instruction.outputs)
        is_ours = instruction.target in ("oarlock_lookup", "oarlock_update")
        return _table_kernel(instruction) if is_ours else _library_call(instruction)
    if instruction.kind == "free":
        return 0, 0
    inputs = instruction.inputs
    return work(instruction.opcode, inputs, instruction.outputs, _terms(instruction, inputs))


def _tensors(shape: Any) -> list[Tensor]:
    if shape.element_type == _TUPLE:
        return [tensor for part in shape.tuple_shapes for tensor in _tensors(part)]
    return [Tensor(tuple(shape.dimensions), _DTYPES.get(shape.element_type, "f8"))]


def _terms(instruction: Instruction, inputs: Sequence[Tensor]) -> int | Fraction | None:
    proto = instruction.proto
    if instruction.opcode == "dot":
        contracted = proto.dot_dimension_numbers.lhs_contracting_dimensions
        return math.prod(inputs[0].shape[axis] for axis in contracted)
    if instruction.kind == "convolution":
        return _convolution_terms(proto, inputs[1])
    if instruction.kind == "window":
        return math.prod(axis.size for axis in proto.window.dimensions)
    if instruction.opcode == "sort":
        return inputs[0].shape[proto.dimensions[0]]
    return None


def _convolution_terms(proto: Any, kernel: Tensor) -> Fraction:
    features = kernel.shape[proto.convolution_dimension_numbers.kernel_output_feature_dimension]
    # A dilated input is mostly zeros, which are not multiplied.
    dilation = math.prod(axis.base_dilation for axis in proto.window.dimensions)
    return Fraction(kernel.size, max(features * dilation, 1))


def _needed(fusion: Instruction) -> dict[Instruction, float]:
    """The share of each instruction's elements that are made: those on which the result depends."""
    needed: dict[Instruction, float] = {}
    for inner in reversed(fusion.fused):
        # Slices are taken to differ, and other users to want the same elements.
        sliced, others = 0.0, 0.0 if inner.users else 1.0
        for user in dict.fromkeys(inner.users):
            share = needed[user] * user.size / max(inner.size, 1)
            if _slices(user, inner):
                sliced += share
            elif user.kind in ("matmul", "convolution", "sort", "unknown"):
                others = 1
            else:
                others = max(others, share, needed[user])
        needed[inner] = min(sliced + others, 1)
    return needed


def _slices(user: Instruction, array: Instruction) -> bool:
    return (user.kind == "gather" or user.opcode == "slice") and user.operands[0] is array


def _fusion_bytes(fusion: Instruction, needed: Mapping[Instruction, float]) -> int:
    """What goes in and out. Of an array that it slices or updates, only those parts count."""
    total = _bytes(fusion.outputs)
    for parameter in (inner for inner in fusion.fused if inner.opcode == "parameter"):
        whole, array = _bytes(parameter.outputs), parameter
        while len(array.users) == 1 and array.users[0].opcode in ("bitcast", "reshape"):
            array = array.users[0]
        writes = [u for u in array.users if u.kind == "scatter" and u.operands[0] is array]
        reads = [user for user in array.users if _slices(user, array)]
        if writes and len(writes) + len(reads) == len(array.users):
            # It is updated in place, so the result is not written anew.
            total -= min(whole, total)
            total += sum(_bytes(user.outputs) for user in reads)
            for user in writes:
                total += work(user.opcode, user.inputs, user.outputs).bytes - _bytes(
                    user.inputs[1:]
                )
        else:
            total += round(whole * needed[parameter])
    return total


def _bytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.bytes for tensor in tensors)


def _table_kernel(call: Instruction) -> tuple[int | None, int | None]:
    """A gather or a scatter of a row for each id. `embedding/kernels/_native.py` has the order."""
    if b"idle_rows = true" in call.proto.backend_config:
        return None, None
    inputs, outputs, writes = call.inputs, call.outputs, call.target == "oarlock_update"
    ids, arrays = inputs[2].size, outputs if writes else inputs[7:]
    rows = [Tensor((ids, *array.shape[1:]), array.dtype) for array in arrays]
    read = _bytes(inputs) - _bytes(arrays) + _bytes(rows)
    return rows[0].size, read + _bytes(rows if writes else outputs)


def _library_call(call: Instruction) -> tuple[int | None, int | None]:
    """Products in cuBLAS and cuDNN, whose results end with a workspace. The rest is unknown."""
    inputs, result, target = call.inputs, call.outputs[:1], call.target
    terms: int | Fraction | None = None
    if target.startswith("__cublas") and (config := _config(call).get("gemm_backend_config")):
        contracted = config["dot_dimension_numbers"]["lhs_contracting_dimensions"]
        terms = math.prod(inputs[0].shape[int(axis)] for axis in contracted)
        return work("dot", inputs, result, terms)
    if target.startswith("__cudnn$conv"):
        # Each gradient takes as many operations as the forward pass, whose window it carries.
        made, kernel = result[0], inputs[1]
        if target.endswith("BackwardInput"):
            made = inputs[0]
        elif target.endswith("BackwardFilter"):
            made, kernel = inputs[1], result[0]
        terms = _convolution_terms(call.proto, kernel)
        moved = work("convolution", inputs, result).bytes
        return work("convolution", inputs, [made], terms).flops, moved
    return None, None


def _config(call: Instruction) -> Mapping[str, Any]:
    config = call.proto.backend_config
    return json.loads(config) if config.startswith(b"{") else {}
