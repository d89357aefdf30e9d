"""Works out how long one run of a kernel takes, and divides that time between its operations."""

from collections import OrderedDict, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from oarlock._compat import operations
from oarlock.cost._hardware import Hardware
from oarlock.cost._resources import MEMORY
from oarlock.cost.estimator._graph import PRODUCT_KINDS, Node, Value
from oarlock.cost.estimator._kernels import Kernel
from oarlock.cost.estimator._usage import operation_usage, table_kernel_usage
from oarlock.cost.rates import collective_s, unit_seconds
from oarlock.cost.rules import updates_of


@dataclass
class NodeCost:
    """One operation's part in one run of a kernel, or the sum of several such parts."""

    bytes: int = 0
    #: The units that it uses of each resource.
    usage: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    compute_s: float = 0
    memory_s: float = 0
    exchange_s: float = 0
    #: Less than the sum of those three where compute time and memory time overlap.
    time_s: float = 0

    def use(self, usage: Mapping[str, float]) -> None:
        for resource, units in usage.items():
            self.usage[resource] += units

    def add(self, other: "NodeCost") -> None:
        self.bytes += other.bytes
        self.use(other.usage)
        self.compute_s += other.compute_s
        self.memory_s += other.memory_s
        self.exchange_s += other.exchange_s
        self.time_s += other.time_s


def cache_hit_rates(kernels: Sequence[Kernel], cache_bytes: int) -> dict[Kernel, float]:
    """The share of each kernel's bytes that it finds in a least-recently-used cache of arrays."""
    hit_rates = {}
    cache: OrderedDict[Value, int] = OrderedDict()
    cached_bytes = 0
    # The program is run twice, since a call finds what the one before it has left.
    for kernel in (*kernels, *kernels):
        touched = _whole_arrays_touched(kernel)
        hit_bytes = sum(size for value, size in touched.items() if value in cache)
        hit_rates[kernel] = hit_bytes / max(sum(touched.values()), 1)
        for value, size in touched.items():
            cached_bytes += size - cache.pop(value, 0)
            cache[value] = size
        while cached_bytes > cache_bytes:
            _, evicted_bytes = cache.popitem(last=False)
            cached_bytes -= evicted_bytes
    return hit_rates


def _whole_arrays_touched(kernel: Kernel) -> dict[Value, int]:
    """With their bytes. Kernels that touch only some rows have none, nor do loops and conds."""
    if kernel.root.kind in ("gather", "scatter", "table", "control"):
        return {}
    return {value: value.bytes for value in (*kernel.reads, *kernel.outputs)}


def price_kernel(
    kernel: Kernel, hardware: Hardware, skew: float, hit_rate: float
) -> dict[Node, NodeCost]:
    """The cost of one run of a kernel, by node. That of a loop or a cond leaves out its bodies.

    Args:
        kernel: What to price.
        hardware: One device.
        skew: The exponent of Zipf's law for the ids of a table kernel.
        hit_rate: The share of the kernel's bytes that it finds in the cache.
    """
    root = kernel.root
    costs = {node: NodeCost() for node in kernel.nodes}
    if root.kind == "table":
        costs[root].use(table_kernel_usage(root, skew))
        costs[root].bytes = int(costs[root].usage["memory"])
    elif root.kind != "control":
        for value, readers in kernel.reads.items():
            if readers:
                # An array is read at most once, and its first reader is charged for it.
                wanted = sum(_bytes_read(reader, value, kernel) for reader in readers)
                costs[readers[0]].bytes += min(wanted, value.bytes)
        costs[root].bytes += _bytes_written(root)
        for node, cost in costs.items():
            cost.use(operation_usage(node, hardware))
            cost.use(_traffic_usage(root, cost.bytes, hit_rate))
    costs[root].usage["kernel"] += 1
    if root.kind == "collective":
        input_bytes = sum(value.bytes for value in root.inputs)
        output_bytes = sum(value.bytes for value in root.outputs)
        size = max(input_bytes, output_bytes)
        costs[root].exchange_s = collective_s(hardware, root.name, size, root.devices)
    _set_times(costs.values(), hardware)
    return costs


def _traffic_usage(root: Node, size: int, hit_rate: float) -> dict[str, float]:
    """The resources that `size` bytes use in the kernel of `root`. Products have their own."""
    if root.kind not in PRODUCT_KINDS:
        return {"memory": (1 - hit_rate) * size, "cached": hit_rate * size}
    is_single_matmul = root.kind == "matmul" and not operations.batch_rank(root.traced_equation)
    return {"operands" if is_single_matmul else "packed": size}


def _set_times(costs: Collection[NodeCost], hardware: Hardware) -> None:
    """Turns the usage of one kernel's nodes into seconds."""
    prices = unit_seconds(hardware)
    for cost in costs:
        for resource, units in cost.usage.items():
            if resource in MEMORY:
                cost.memory_s += units * prices[resource]
            else:
                cost.compute_s += units * prices[resource]
    compute_s = sum(cost.compute_s for cost in costs)
    memory_s = sum(cost.memory_s for cost in costs)
    # An accelerator computes while it reads, so a kernel takes only the longer of the two times. A
    # CPU's prices are calibrated for their sum.
    scale = 1.0
    if hardware.platform != "cpu" and compute_s + memory_s > 0:
        scale = max(compute_s, memory_s) / (compute_s + memory_s)
    for cost in costs:
        cost.time_s = scale * (cost.compute_s + cost.memory_s) + cost.exchange_s


def _bytes_read(node: Node, value: Value, kernel: Kernel) -> int:
    """How much of a stored array a node of the kernel reads."""
    is_overwritten = node is kernel.root and value in kernel.in_place.values()
    if is_overwritten and node.kind == "scatter":
        # A scatter reads only the rows that it combines its updates with.
        only_replaces = node.name in ("scatter", "dynamic_update_slice")
        return 0 if only_replaces else _bytes_written(node)
    # The operand may be a view of the stored array, so it is recognised by its size.
    is_first_operand = node.inputs[0].bytes == value.bytes
    if is_first_operand and (node.kind == "gather" or node.name == "slice"):
        return node.outputs[0].bytes
    if kernel.root.name in ("slice", "dynamic_slice"):
        # The kernel computes only the elements that its result needs.
        return min(value.bytes, _bytes_written(kernel.root))
    return value.bytes


def _bytes_written(node: Node) -> int:
    if node.kind == "scatter":
        updates = updates_of(node.name, [value.tensor for value in node.inputs])
        return sum(update.bytes for update in updates)
    return sum(value.bytes for value in node.outputs)
