"""What a kernel uses of a device, and how long that takes."""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from oarlock._compat import operations
from oarlock.cost._fusion import Kernel
from oarlock.cost._graph import Node, Value
from oarlock.cost.devices import Hardware
from oarlock.cost.rates import MEMORY, collective_s, table_usage, unit_seconds
from oarlock.cost.rules import updates_of, work
from oarlock.cost.traffic import distinct_rows


@dataclass
class Share:
    """One node's part in one run of a kernel."""

    bytes: int = 0
    #: By the resources of `_rates`.
    usage: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    compute_s: float = 0
    memory_s: float = 0
    exchange_s: float = 0
    time_s: float = 0

    def __add__(self, other: "Share") -> "Share":
        usage = {k: self.usage.get(k, 0) + other.usage.get(k, 0) for k in self.usage | other.usage}
        sums = {k: v + getattr(other, k) for k, v in vars(self).items() if k != "usage"}
        return Share(usage=usage, **sums)


def flops_of(node: Node, skew: float) -> int | None:
    if node.call is not None:
        ids, call = sum(count for _, count in node.call.tables), node.call
        stepped = (call.swept or distinct_rows(call, skew)) if node.in_place else 0
        # A multiply-add for each id, and about four operations for each array of a stepped row.
        return (2 * ids + 4 * call.arrays * stepped) * call.dim
    if node.kind in ("control", "free") or node.name == "convert_element_type":
        return 0
    flops = _operations(node)
    is_float = any(v.dtype.startswith(("float", "bfloat", "complex")) for v in node.inputs)
    return flops if is_float or node.kind in ("matmul", "convolution", "unknown") else 0


def cached_shares(kernels: Sequence[Kernel], cache_bytes: int) -> dict[Kernel, float]:
    """How much of each one's traffic is to arrays that were touched less than a cache ago."""
    touched = {
        kernel: {v: v.tensor.bytes for v in (*kernel.reads, *kernel.root.outputs)}
        if kernel.root.kind not in ("gather", "scatter", "table", "control")
        else {}
        for kernel in kernels
    }
    found, recent, held = {}, OrderedDict[Value, int](), 0
    # The second pass finds what the last call has left.
    for kernel in (*kernels, *kernels):
        sizes = touched[kernel]
        hits = sum(size for value, size in sizes.items() if value in recent)
        found[kernel] = hits / max(sum(sizes.values()), 1)
        for value, size in sizes.items():
            held += size - recent.pop(value, 0)
            recent[value] = size
        while held > cache_bytes:
            held -= recent.popitem(last=False)[1]
    return found


def shares(kernel: Kernel, hardware: Hardware, skew: float, cached: float) -> dict[Node, Share]:
    root, parts = kernel.root, {node: Share() for node in kernel.nodes}
    if root.call is not None:
        call, ids = root.call, sum(count for _, count in root.call.tables)
        sizes = (
            call.bags,
            distinct_rows(call, skew),
            call.dim,
            call.arrays,
            call.row_bytes,
            call.swept,
        )
        parts[root].usage |= table_usage(bool(root.in_place), ids, *sizes, call.decays)
        parts[root].bytes = int(parts[root].usage["memory"])
    elif not root.bodies:
        for value, readers in kernel.reads.items():
            if readers:
                read = sum(_bytes_read(reader, value, kernel) for reader in readers)
                parts[readers[0]].bytes += min(read, value.tensor.bytes)
        parts[root].bytes += _bytes_written(root)
        for node, part in parts.items():
            _count(node, part.usage, hardware)
            if root.kind in ("matmul", "convolution"):
                is_single = root.kind == "matmul" and not operations.batch_rank(root.equation)
                part.usage["operands" if is_single else "packed"] += part.bytes
            else:
                part.usage["memory"] += (1 - cached) * part.bytes
                part.usage["cached"] += cached * part.bytes
    parts[root].usage["kernel"] += 1
    if root.kind == "collective":
        size = max(sum(v.tensor.bytes for v in side) for side in (root.inputs, root.outputs))
        parts[root].exchange_s = collective_s(hardware, root.name, size, root.devices)
    _price(parts, hardware)
    return parts


def _price(parts: Mapping[Node, Share], hardware: Hardware) -> None:
    prices = unit_seconds(hardware)
    for part in parts.values():
        part.memory_s = sum(n * prices[k] for k, n in part.usage.items() if k in MEMORY)
        part.compute_s = sum(n * prices[k] for k, n in part.usage.items() if k not in MEMORY)
    compute, memory = (
        sum(getattr(p, k) for p in parts.values()) for k in ("compute_s", "memory_s")
    )
    # An accelerator computes while it reads. A CPU's calibrated prices are for the sum.
    overlaps = hardware.platform != "cpu" and compute + memory > 0
    scale = max(compute, memory) / (compute + memory) if overlaps else 1
    for part in parts.values():
        part.time_s = scale * (part.compute_s + part.memory_s) + part.exchange_s


def _operations(node: Node) -> int | None:
    inputs, outputs = ([value.tensor for value in side] for side in (node.inputs, node.outputs))
    return work(node.name, inputs, outputs, node.terms).flops


def _count(node: Node, usage: dict[str, float], hardware: Hardware) -> None:
    kind, count = node.kind, _operations(node) or 0
    made = sum(value.tensor.size for value in node.outputs)
    if kind in ("matmul", "convolution"):
        rate = hardware._matrix_rate(node.inputs[0].dtype)
        if node.inputs[0].dtype == "float32" and operations.is_exact_product(node.equation):
            # Six passes of bfloat16 on a TPU; no tensor cores on a GPU.
            exact = {"tpu": rate / 6, "gpu": hardware._vector_rate}
            rate = exact.get(hardware.platform, rate)
        features = operations.features(node.equation, node.outputs[0].shape)
        sizes = math.ceil(node.terms or 1), max(features, 1)
        # The gradient of a stride takes the slower routine too.
        is_slow = node.is_transposed or operations.input_dilation(node.equation) > 1
        resource = f"transposed_{kind}" if is_slow else kind
        if hardware.platform == "cpu":
            # It multiplies the zeros between a transposed convolution's inputs too.
            count *= operations.input_dilation(node.equation)
        usage[resource] += count * _waste(sizes, hardware) * hardware._matrix_rate("float32") / rate
        if rank := operations.batch_rank(node.equation):
            usage["matrices"] += math.prod(node.outputs[0].shape[:rank])
            usage["transpose"] += node.inputs[0].tensor.size * (resource == "transposed_matmul")
        if kind == "convolution":
            usage["taps"] += operations.window_size(node.equation) * made / sizes[1]
    elif kind == "pairs":
        # The C++ kernel multiplies about the whole square of fields. It first transposes
        # each example's vectors, or for the gradient spreads its pairs over that square.
        is_gradient = node.name.endswith("gradient")
        usage["matmul"] += count * (1 if is_gradient else 2)
        sizes_in = [value.tensor.size for value in node.inputs]
        usage["transpose"] += 2 * sizes_in[0] if is_gradient else sum(sizes_in)
    elif kind in ("gather", "scatter") and not node.name.startswith("dynamic"):
        moved = node.outputs[0] if kind == "gather" else node.inputs[2]
        rows = node.inputs[1].tensor.size // max(node.inputs[1].shape[-1], 1)
        is_strided = moved.tensor.size > rows and operations.indexes_last(node.equation)
        usage["transpose" if is_strided else kind] += moved.tensor.size * (1 + is_strided)
        usage["index"] += rows
        if node.inputs[0].tensor.bytes > hardware.cache_bytes:
            usage["row"] += rows
    elif kind == "movement" and node.name in ("transpose", "rev", "tile"):
        usage["transpose" if _moves_last(node) else "shuffle"] += made
    elif kind == "reduction" and node.name.startswith(("cum", "arg")):
        usage["running"] += count
    elif kind == "window" and (len(node.outputs) > 1 or made > node.inputs[0].tensor.size):
        usage["search"] += count if len(node.outputs) > 1 else made * float(node.terms or 1)
    elif kind in ("transcendental", "reduction", "sort", "window"):
        usage[kind] += count
    else:
        usage["vector"] += count


def _moves_last(node: Node) -> bool:
    """Whether neighbours in memory are torn apart."""
    order = node.order or (node.equation and node.equation.params.get("permutation"))
    kept = [d for d in order or () if node.inputs[0].shape[d] > 1]
    return bool(kept) and kept[-1] != max(kept)


def _waste(sizes: tuple[int, int], hardware: Hardware) -> float:
    """A matrix unit works on whole tiles, of the summed and of the last free dimension."""
    tiles = {"tpu": (128, 128), "gpu": (16, 16), "cpu": (1, 16)}[hardware.platform]
    summed, free = (-(-n // tile) * tile / max(n, 1) for n, tile in zip(sizes, tiles, strict=True))
    return summed * free


def _bytes_read(node: Node, value: Value, kernel: Kernel) -> int:
    is_overwritten = node is kernel.root and value in kernel.in_place.values()
    if is_overwritten and node.kind == "scatter":
        return 0 if node.name in ("scatter", "dynamic_update_slice") else _bytes_written(node)
    is_source = node.inputs[0].tensor.bytes == value.tensor.bytes
    if is_source and (node.kind == "gather" or node.name == "slice"):
        return node.outputs[0].tensor.bytes
    # A loop computes only the elements that its result needs.
    is_loop = kernel.root.name in ("slice", "dynamic_slice")
    return min(value.tensor.bytes, _bytes_written(kernel.root)) if is_loop else value.tensor.bytes


def _bytes_written(node: Node) -> int:
    inputs, outputs = ([value.tensor for value in side] for side in (node.inputs, node.outputs))
    written: Any = updates_of(node.name, inputs) if node.kind == "scatter" else outputs
    return sum(tensor.bytes for tensor in written)
