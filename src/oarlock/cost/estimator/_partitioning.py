"""Gives every array its shape on one device, and adds the collectives that the compiler would.

As in XLA's partitioner, shardings first propagate from the arguments, along the dimensions that an
operation ties together by giving them the same label. Then each operation is split as most of its
data already is, and any array that is split otherwise is moved. The body of a `shard_map` has local
shapes from the start, so nothing changes there.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from oarlock._compat.dimension_labels import labels_of
from oarlock.cost.estimator._graph import PRODUCT_KINDS, Graph, MeshAxis, Node, Split, Value

#: How the work of an operation is split: the mesh axes for each label.
_WorkSplit = dict[Hashable, tuple[MeshAxis, ...]]


class _Labelled(NamedTuple):
    """An array, with a label for each dimension. One that is labelled None cannot be split."""

    value: Value
    labels: Sequence[Hashable]


class _Tie(NamedTuple):
    """Arrays whose dimensions should be split alike wherever they have the same label."""

    sources: list[_Labelled]
    results: list[_Labelled]


def partition(root: Graph) -> int:
    """Rewrites a graph and all those inside it for one device. Returns the number of devices."""
    graphs = list(root.graphs())
    values = {value for graph in graphs for value in _values_in(graph)}
    mesh_axes: set[MeshAxis] = set()
    for value in values:
        mesh_axes.update(*value.split.values())
    if not mesh_axes:
        return 1

    _propagate(list(_ties_in(root)))
    for graph in graphs:
        resharded: dict[Hashable, Value] = {}
        graph.nodes = [new for node in graph.nodes for new in _localize(node, resharded)]
    for value in values:
        if value.split:
            value.shape = _local_shape(value.shape, value.split)
            value.symbolic_shape = None
    return _device_count([mesh_axes])


def _values_in(graph: Graph) -> Iterator[Value]:
    yield from graph.inputs
    yield from graph.outputs
    for node in graph.nodes:
        yield from node.inputs
        yield from node.outputs


def _ties_in(graph: Graph) -> Iterator[_Tie]:
    """The ties of a graph and of those inside it, in program order. It labels their nodes."""
    for node in graph.nodes:
        for body in node.bodies:
            yield from map(_identity_tie, node.inputs, body.inputs)
            yield from _ties_in(body)
            yield from map(_identity_tie, body.outputs, node.outputs)
            for output, operand in body.in_place.items():
                yield _identity_tie(body.outputs[output], body.inputs[operand])
        if node.labels is None and node.equation is not None and not node.bodies:
            input_shapes = [value.shape for value in node.inputs]
            output_shapes = [value.shape for value in node.outputs]
            node.labels = labels_of(node.equation, node.kind, input_shapes, output_shapes)
        if node.labels is not None:
            yield _tie_of(node)


def _identity_tie(source: Value, result: Value) -> _Tie:
    dimensions = range(len(source.shape))
    return _Tie([_Labelled(source, dimensions)], [_Labelled(result, dimensions)])


def _tie_of(node: Node) -> _Tie:
    assert node.labels is not None
    return _Tie(
        list(map(_Labelled, node.inputs, node.labels.inputs)),
        list(map(_Labelled, node.outputs, node.labels.outputs)),
    )


def _propagate(ties: Sequence[_Tie]) -> None:
    """Propagates shardings forwards until nothing changes, and then in both directions."""
    changed = True
    while changed:
        changed = False
        for tie in ties:
            changed |= _apply_split(_choose_split(tie), tie.results)
    changed = True
    while changed:
        changed = False
        for tie in reversed(ties):
            changed |= _apply_split(_choose_split(tie), tie.sources + tie.results)


def _choose_split(tie: _Tie) -> _WorkSplit:
    """Splits an operation's work as most of its bytes already are."""
    votes: Counter[tuple[Hashable, tuple[MeshAxis, ...]]] = Counter()
    for value, labels in tie.sources + tie.results:
        for dimension, axes in value.split.items():
            if labels[dimension] is not None:
                votes[labels[dimension], axes] += value.bytes
    chosen: _WorkSplit = {}
    for (label, axes), _ in votes.most_common():
        if label not in chosen and _are_unused(axes, chosen.values()):
            chosen[label] = axes
    return chosen


def _apply_split(chosen: _WorkSplit, targets: list[_Labelled]) -> bool:
    """Splits the targets' dimensions that are still open. Returns whether there were any."""
    changed = False
    for value, labels in targets:
        # An argument or a constant, which has a name, comes as it is.
        if not chosen or value.has_fixed_split or value.name:
            continue
        for dimension, label in enumerate(labels):
            is_open = dimension not in value.split
            if is_open and label in chosen and _are_unused(chosen[label], value.split.values()):
                value.split[dimension] = chosen[label]
                changed = True
    return changed


def _localize(node: Node, resharded: dict[Hashable, Value]) -> list[Node]:
    """The node for one device, between the nodes that move its inputs and its outputs.

    `resharded` has the inputs that have been moved so far, so that other nodes can share them.
    """
    if node.labels is None:
        return [node]
    tie = _tie_of(node)
    chosen = _choose_split(tie)
    if node.name == "reshard":
        # Its labels are the numbers of its dimensions.
        chosen = dict(node.outputs[0].split.items())
    before = _localize_inputs(node, tie.sources, chosen, resharded)
    after = _localize_outputs(node, tie.results, chosen)
    return [*before, node, *after]


def _localize_inputs(
    node: Node, inputs: list[_Labelled], chosen: _WorkSplit, resharded: dict[Hashable, Value]
) -> list[Node]:
    """Gives the node inputs that are split as its work is. Returns the nodes that make them."""
    added = []
    node.inputs = list(node.inputs)
    for position, (value, labels) in enumerate(inputs):
        needed = _split_for(labels, chosen)
        if needed == value.split:
            continue
        key = (value, *needed.items())
        if key not in resharded:
            resharded[key] = value.like(_local_shape(value.shape, needed))
            name, devices = _resharding(value.split, needed)
            added.append(Node(name, [value], [resharded[key]], node.origin, devices=devices))
        node.inputs[position] = resharded[key]
    return added


def _localize_outputs(node: Node, outputs: list[_Labelled], chosen: _WorkSplit) -> list[Node]:
    """Gives the node outputs that are split as its work is. Returns the nodes that finish them."""
    output_labels = {label for _, labels in outputs for label in labels}
    # Where a dimension is both split and summed over, each device has only a partial sum.
    partial_sums = _device_count(
        axes for label, axes in chosen.items() if label not in output_labels
    )
    if node.terms is not None and node.kind in PRODUCT_KINDS:
        node.terms /= partial_sums

    added = []
    node.outputs = list(node.outputs)
    for position, (value, labels) in enumerate(outputs):
        computed = _split_for(labels, chosen)
        if partial_sums > 1:
            is_scattered = _device_count(value.split.values()) > _device_count(computed.values())
            name = "reduce_scatter" if is_scattered else "psum"
            devices = partial_sums
        elif computed != value.split:
            name, devices = _resharding(computed, value.split)
        else:
            continue
        local = value.like(_local_shape(value.shape, computed))
        node.outputs[position] = local
        added.append(Node(name, [local], [value], node.origin, devices=devices))
    return added


def _split_for(labels: Sequence[Hashable], chosen: _WorkSplit) -> Split:
    return {dimension: chosen[label] for dimension, label in enumerate(labels) if label in chosen}


def _resharding(old: Split, new: Split) -> tuple[str, int]:
    """The operation that changes one split into another, and how many devices take part in it."""
    undone = [axes for dimension, axes in old.items() if new.get(dimension) != axes]
    if not undone:
        # Each device has all that it needs already.
        return "slice", 1
    name = "all_to_all" if undone[0] in new.values() else "all_gather"
    return name, _device_count(undone)


def _are_unused(axes: Iterable[MeshAxis], used: Iterable[Iterable[MeshAxis]]) -> bool:
    """A mesh axis can split only one dimension of an array."""
    return all(set(axes).isdisjoint(other) for other in used)


def _device_count(groups: Iterable[Iterable[MeshAxis]]) -> int:
    return math.prod(axis.size for axes in groups for axis in axes)


def _local_shape(shape: tuple[int, ...], split: Split) -> tuple[int, ...]:
    """The shape of the largest shard."""
    local = list(shape)
    for dimension, axes in split.items():
        shards = _device_count([axes])
        local[dimension] = (shape[dimension] + shards - 1) // shards
    return tuple(local)
