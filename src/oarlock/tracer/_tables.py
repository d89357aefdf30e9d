"""Finds the embedding tables in a graph.

A table may be most of the device's memory, and a step touches only a few of its rows. So the
tracer must never read a table whole, copy it, or give it a shadow array. It looks only at the rows
that a step reads or writes.
"""

from collections import defaultdict

from oarlock._compat import elements, jaxprs
from oarlock.tracer._graph import Graph, Op, Value, reachable

#: From this many elements on, a floating-point array that is only ever indexed counts as a table.
MIN_TABLE_ELEMENTS = 2**16

_READS = {"gather", "dynamic_slice"}
_WRITES = elements.SCATTERS | {"dynamic_update_slice"}


def find_tables(graph: Graph) -> dict[Value, Value]:
    """Maps every version of every table to the argument or constant that it started as.

    A write gives a new version of a table, and so does crossing into or out of a loop or a branch.
    """
    across_writes = defaultdict(list)
    for op in graph.ops:
        for before, after in partial_writes(op):
            across_writes[before].append(after)
            across_writes[after].append(before)
    scanned = {value for op in graph.ops for value in scanned_values(op)}

    def adjacent_versions(value: Value) -> list[Value]:
        return [*value.flows_to, *value.flows_from, *across_writes[value]]

    tables: dict[Value, Value] = {}
    for root in graph.values:
        if not (root.is_argument or root.is_constant) or not getattr(root.aval, "ndim", 0):
            continue
        versions = reachable([root], adjacent_versions)
        # A scan reads all of what it goes along.
        if _is_table(root, versions) and not versions & scanned:
            for version in versions:
                tables.setdefault(version, root)
    return tables


def partial_writes(op: Op) -> list[tuple[Value, Value]]:
    """Returns the operands of which `op` writes a part, each with the result that replaces it."""
    if op.primitive in _WRITES or jaxprs.written_rows(op.equation) is not None:
        return list(zip(_indexed_operands(op), op.outputs, strict=True))
    return []


def scanned_values(op: Op) -> list[Value]:
    """Returns the operands that a scan slices and the results that it stacks."""
    if op.primitive != "scan":
        return []
    num_constants, num_carried = jaxprs.scan_counts(op.equation)
    return [*op.inputs[num_constants + num_carried :], *op.outputs[num_carried:]]


def _is_table(root: Value, versions: set[Value]) -> bool:
    """Returns whether a table kernel indexes the array, or it is large and only ever indexed."""
    is_only_indexed = True
    for version in versions:
        for op in version.users:
            if version not in _indexed_operands(op):
                is_only_indexed = False
            elif op.primitive == jaxprs.KERNEL:
                return True
    return is_only_indexed and root.is_inexact and root.aval.size >= MIN_TABLE_ELEMENTS


def _indexed_operands(op: Op) -> list[Value]:
    """Returns the operands of which `op` reads or writes only a part."""
    if op.primitive == jaxprs.KERNEL:
        return op.inputs[: jaxprs.table_operands(op.equation)]
    if op.primitive in _READS or op.primitive in _WRITES:
        return op.inputs[:1]
    return []
