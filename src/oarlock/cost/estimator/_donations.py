"""Finds the state that a function updates without having it donated, and what that costs.

The other passes already count the copies that this causes. Here they are traced back to the
arguments, so that a report can say which to donate.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from oarlock.cost._results import Cost, MissedDonation
from oarlock.cost.estimator._graph import PRODUCT_KINDS, Graph, Node, Value
from oarlock.cost.estimator._traced import Traced

#: An argument with less state than this on a device is not worth a report.
_MIN_BYTES = 10**6
#: Nor is a donation that would save less than this share both of the time and of the peak memory.
_MIN_SAVED_SHARE = 0.05


def updated_inputs(graph: Graph) -> list[int]:
    """The positions of the inputs that have a later version among the outputs, changed or not.

    Shapes alone would not tell a table that is trained from an equal one that is only read, so this
    follows the data.
    """
    producers = graph.producers()
    unclaimed = {value: position for position, value in enumerate(graph.inputs)}
    positions = []
    for output in graph.outputs:
        for value in _earlier_versions(output, producers):
            if value in unclaimed and value.tensor == output.tensor:
                positions.append(unclaimed.pop(value))
                break
    return positions


def _earlier_versions(value: Value, producers: Mapping[Value, Node]) -> Iterator[Value]:
    """The value, and the arrays that it is an update of. First operands are followed first."""
    pending = [value]
    seen = set()
    while pending:
        value = pending.pop()
        if value in seen:
            continue
        seen.add(value)
        yield value
        if value in producers:
            pending += reversed(_updated_operands(producers[value], value))


def _updated_operands(node: Node, result: Value) -> list[Value]:
    """The operands that one of a node's results could overwrite."""
    position = node.outputs.index(result)
    if position in node.in_place:
        return [node.inputs[node.in_place[position]]]
    if node.is_view:
        return node.inputs[:1]
    if node.kind in PRODUCT_KINDS:
        return []
    return [operand for operand in node.inputs if operand.size == result.size]


def missed_donation(
    traced: Traced, updated: Sequence[int], cost: Cost, cost_of: Callable[[Traced], Cost]
) -> MissedDonation | None:
    """What donating the updated arrays would save, or None if that is too little to mention.

    Args:
        traced: The function.
        updated: The positions in `traced.arrays` of those that it updates.
        cost: Its cost with the donations that it has.
        cost_of: Works out the cost in the same way, for other donations.
    """
    # Arguments are always alive, so this has the size of each on one device.
    bytes_by_name = {buffer.name: buffer.bytes for buffer in cost.alive_at_peak}
    names_by_argnum = defaultdict(list)
    for position in sorted(set(updated) - set(traced.donated)):
        names_by_argnum[traced.argnums[position]].append(traced.names[position])
    argnums = {
        argnum
        for argnum, names in names_by_argnum.items()
        if sum(bytes_by_name[name] for name in names) >= _MIN_BYTES
    }
    if not argnums:
        return None

    if_donated = cost_of(traced.donating(argnums))
    saved_s = max(0, cost.time_s - if_donated.time_s)
    saved_bytes = max(0, cost.peak_memory_bytes - if_donated.peak_memory_bytes)
    saves_time = saved_s > _MIN_SAVED_SHARE * cost.time_s
    saves_memory = saved_bytes > _MIN_SAVED_SHARE * cost.peak_memory_bytes
    if not saves_time and not saves_memory:
        return None
    already_donated = {traced.argnums[position] for position in traced.donated}
    copied = [name for argnum in sorted(argnums) for name in names_by_argnum[argnum]]
    return MissedDonation(
        argnums=tuple(sorted(argnums)),
        donate_argnums=tuple(sorted(argnums | already_donated)),
        bytes=sum(bytes_by_name[name] for name in copied),
        largest=max(copied, key=lambda name: bytes_by_name[name]),
        saved_time_s=saved_s,
        saved_memory_bytes=saved_bytes,
    )
