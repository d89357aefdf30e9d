"""Counts the FLOPs and bytes of HLO instructions.

The rules for single operations are the cost model's, so that a profile and an estimate agree. This
module adds what only a compiled program has: fusions, and calls of kernels and libraries.
"""

import json
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from oarlock.cost import rules
from oarlock.cost.rules import Tensor
from oarlock.profiler.analysis.sites import CONTROL_FLOW_OPCODES
from oarlock.profiler.formats.hlo import Instruction

#: Where Oarlock's CPU table kernels take the ids among their inputs.
_IDS_INPUT = 2
#: Where the lookup kernel's inputs go on with the arrays that it reads rows from.
_FIRST_TABLE_INPUT = 7


class Work(NamedTuple):
    """What one run does. A count is None if it is unknown.

    Attributes:
        flops: Floating-point operations, of which a multiply-add is two.
        bytes: Bytes read plus bytes written.
    """

    flops: int | None
    bytes: int | None


_UNKNOWN = Work(None, None)


def work_of(instruction: Instruction) -> Work:
    """The work of one run. A fusion must have been through `Module.unfuse`."""
    if instruction.opcode == "fusion":
        return _fusion_work(instruction)
    if instruction.opcode == "custom-call":
        return _custom_call_work(instruction)
    # The work of a loop, branch or call is counted with the operations within it.
    if instruction.kind == "free" or instruction.opcode in CONTROL_FLOW_OPCODES:
        return Work(0, 0)
    inputs = instruction.inputs
    terms = _terms(instruction, inputs)
    return Work(*rules.work(instruction.opcode, inputs, instruction.outputs, terms))


def _terms(instruction: Instruction, inputs: Sequence[Tensor]) -> int | Fraction | None:
    """How many terms make up each element of the result, where shapes alone do not tell."""
    proto = instruction.proto
    if instruction.opcode == "dot":
        contracted = proto.dot_dimension_numbers.lhs_contracting_dimensions
        return math.prod(inputs[0].shape[axis] for axis in contracted)
    if instruction.kind == "convolution":
        return _convolution_terms(instruction, kernel=inputs[1])
    if instruction.kind == "window":
        return math.prod(axis.size for axis in proto.window.dimensions)
    if instruction.opcode == "sort":
        return inputs[0].shape[proto.dimensions[0]]
    return None


def _convolution_terms(convolution: Instruction, kernel: Tensor) -> Fraction:
    proto = convolution.proto
    features = kernel.shape[proto.convolution_dimension_numbers.kernel_output_feature_dimension]
    # A dilated input is mostly zeros, which are not multiplied.
    dilation = math.prod(axis.base_dilation for axis in proto.window.dimensions)
    return Fraction(kernel.size, max(features * dilation, 1))


def _fusion_work(fusion: Instruction) -> Work:
    """A fusion computes only the elements that its result depends on, and stores no others."""
    needed = _needed_shares(fusion)
    moved = _fusion_bytes(fusion, needed)
    flops = 0
    for inner, share in needed.items():
        inner_flops = work_of(inner).flops
        if inner_flops is None:
            return Work(None, moved)
        flops += round(inner_flops * share)
    return Work(flops, moved)


def _needed_shares(fusion: Instruction) -> dict[Instruction, float]:
    """For each instruction in a fusion, the share of its elements that the result depends on."""
    needed: dict[Instruction, float] = {}
    for inner in reversed(fusion.fused):
        # Slices are assumed to take different elements, and other users to take the same ones.
        by_slices = 0.0
        by_others = 0.0 if inner.users else 1.0
        for user in dict.fromkeys(inner.users):
            share = needed[user] * user.size / max(inner.size, 1)
            if _takes_slice(user, inner):
                by_slices += share
            elif user.kind in ("matmul", "convolution", "sort", "unknown"):
                by_others = 1.0
            else:
                by_others = max(by_others, share, needed[user])
        needed[inner] = min(by_slices + by_others, 1)
    return needed


def _takes_slice(user: Instruction, array: Instruction) -> bool:
    return (user.kind == "gather" or user.opcode == "slice") and user.operands[0] is array


def _fusion_bytes(fusion: Instruction, needed: Mapping[Instruction, float]) -> int:
    """The bytes in and out. Of an array that it slices or updates, only that part counts."""
    total = _bytes(fusion.outputs)
    for parameter in fusion.fused:
        if parameter.opcode != "parameter":
            continue
        whole = _bytes(parameter.outputs)
        touched = _bytes_updated_in_place(parameter)
        if touched is None:
            total += round(whole * needed[parameter])
        else:
            # The array is also the result, which is therefore not written anew.
            total = max(total - whole, 0) + touched
    return total


def _bytes_updated_in_place(parameter: Instruction) -> int | None:
    """The bytes that a fusion touches in an array, or None if it does not update it in place."""
    array = parameter
    while len(array.users) == 1 and array.users[0].opcode in ("bitcast", "reshape"):
        array = array.users[0]
    writes = [user for user in array.users if user.kind == "scatter" and user.operands[0] is array]
    reads = [user for user in array.users if _takes_slice(user, array)]
    if not writes or len(writes) + len(reads) != len(array.users):
        return None
    touched = sum(_bytes(read.outputs) for read in reads)
    for write in writes:
        # The indices and the updates are counted as parameters, if they come from outside.
        touched += rules.work(write.opcode, write.inputs, write.outputs).bytes
        touched -= _bytes(write.inputs[1:])
    return touched


def _bytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.bytes for tensor in tensors)


def _custom_call_work(call: Instruction) -> Work:
    """The work of Oarlock's own kernels and of cuBLAS and cuDNN. That of any other is unknown."""
    target = call.custom_call_target
    if target.startswith("oarlock_dots"):
        name = target.replace("oarlock", "pairwise")
        return Work(*rules.work(name, call.inputs, call.outputs))
    if target in ("oarlock_lookup", "oarlock_update"):
        return _table_kernel_work(call)
    if target.startswith("__cublas"):
        return _cublas_work(call)
    if target.startswith("__cudnn$conv"):
        return _cudnn_work(call)
    return _UNKNOWN


def _table_kernel_work(call: Instruction) -> Work:
    """A lookup reads a row for each id. An update reads and writes it, and its slots too."""
    # With this setting the kernel also visits rows that the batch does not name.
    if b"idle_rows = true" in call.proto.backend_config:
        return _UNKNOWN
    inputs = call.inputs
    is_update = call.custom_call_target == "oarlock_update"
    tables = call.outputs if is_update else inputs[_FIRST_TABLE_INPUT:]
    id_count = inputs[_IDS_INPUT].size
    rows = [Tensor((id_count, *table.shape[1:]), table.dtype) for table in tables]
    read = _bytes(inputs) - _bytes(tables) + _bytes(rows)
    written = _bytes(rows if is_update else call.outputs)
    return Work(rows[0].size, read + written)


def _cublas_work(call: Instruction) -> Work:
    serialized = call.proto.backend_config
    if not serialized.startswith(b"{"):
        return _UNKNOWN
    config = json.loads(serialized).get("gemm_backend_config")
    if not config:
        return _UNKNOWN
    inputs = call.inputs
    contracted = config["dot_dimension_numbers"]["lhs_contracting_dimensions"]
    terms = math.prod(inputs[0].shape[int(axis)] for axis in contracted)
    # The second output is a workspace.
    return Work(*rules.work("dot", inputs, call.outputs[:1], terms))


def _cudnn_work(call: Instruction) -> Work:
    """Each gradient of a convolution takes as many FLOPs as the forward pass."""
    inputs = call.inputs
    # The second output is a workspace.
    result = call.outputs[0]
    if call.custom_call_target.endswith("BackwardInput"):
        forward_output, kernel = inputs[:2]
    elif call.custom_call_target.endswith("BackwardFilter"):
        forward_output = inputs[1]
        kernel = result
    else:
        forward_output = result
        kernel = inputs[1]
    terms = _convolution_terms(call, kernel)
    return Work(
        flops=rules.work("convolution", inputs, [forward_output], terms).flops,
        bytes=rules.work("convolution", inputs, [result]).bytes,
    )
