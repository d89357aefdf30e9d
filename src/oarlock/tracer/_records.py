"""Records: the extra results that an instrumented program computes beside its own.

A compiled program cannot append to a log, so records are ordinary arrays of fixed shapes. They
leave a loop, a branch or a shard_map among its results, and this module says how they are combined
there. Every array in a record has one leading axis for each shard_map that it has left.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from oarlock.tracer._statistics import Aggregates, merge

_T = TypeVar("_T")


class Record(NamedTuple, Generic[_T]):
    """An optional value in a compiled program."""

    #: False in a branch that was not taken, or a loop that did not run. The content is then zeros.
    is_present: Array | np.bool_
    content: _T


class TapeEntry(NamedTuple):
    """The outcome of an operation that a replay cannot run again, such as a callback."""

    #: Its results, with None for each that is a table or no array.
    results: list[Array | None]
    #: Whether it wrote a NaN or an infinity to a table, or None if it writes to no table.
    wrote_non_finite: Array | None


#: By the index of the operation.
Tape: TypeAlias = dict[int, Record[TapeEntry]]


class OperandSummary(NamedTuple):
    """An operand's least and greatest finite element, and counts of its special elements."""

    min: Array
    max: Array
    nans: Array
    infs: Array
    zeros: Array


class Event(NamedTuple):
    """The circumstances in which a NaN or an infinity began at a watched site."""

    #: Identifies the site, the time and the shard.
    stamp: Array
    #: The iteration of each enclosing loop, outermost first.
    iterations: tuple[Array, ...]
    #: For each operand of the site's operation, with None for a table or what is not numbers.
    operands: list[OperandSummary | None]
    #: The NaN or the infinity itself, or None if it was written to a table.
    sample: Array | None
    #: The whole array that it lies in, if the run was focused on this site.
    array: Array | None


class Records(NamedTuple):
    """All records of one run of a body. Tensors and sites are known by their numbers."""

    #: The statistics of a group of tensors, which lie along the last axis. A loop merges them over
    #: its iterations.
    aggregates: dict[tuple[int, ...], Aggregates]
    #: Each tensor's elements. A scan stacks them, and a while loop keeps its last iteration's.
    elements: dict[int, Record[Array]]
    #: Loops keep the tape as they keep the elements.
    tape: Tape
    #: Each watched site's event. A loop keeps the first.
    events: dict[int, Record[Event]]

    @classmethod
    def empty(cls) -> "Records":
        return cls({}, {}, {}, {})

    @classmethod
    def absent(cls, templates: Iterable["Records"]) -> "Records":
        """Returns zeros for every record that any of the templates has.

        All branches of a cond must return the same structure, and a loop's carry needs a start.
        """
        records = cls.empty()
        for template in templates:
            records.update(jax.tree.map(jnp.zeros_like, template))
        return records

    def update(self, other: "Records") -> None:
        """Adds the records of `other` in place."""
        self.aggregates.update(other.aggregates)
        self.elements.update(other.elements)
        self.tape.update(other.tape)
        self.events.update(other.events)

    def packed(self) -> "Records":
        """Returns the records with like aggregates concatenated along their last axis.

        Each separate array costs time in a loop's carry and in the transfer to the host.
        """
        groups = defaultdict(list)
        for numbers, aggregates in self.aggregates.items():
            groups[_layout_of(aggregates)].append(numbers)
        packed = {}
        for group in groups.values():
            all_numbers = tuple(number for numbers in group for number in numbers)
            members = [self.aggregates[numbers] for numbers in group]
            packed[all_numbers] = jax.tree.map(lambda *x: jnp.concatenate(x, -1), *members)
        return self._replace(aggregates=packed)

    def followed_by(self, later: "Records") -> "Records":
        """Combines these records with those of a loop's next iteration."""
        return Records(
            {key: merge(old, later.aggregates[key]) for key, old in self.aggregates.items()},
            {key: _first_present(later.elements[key], old) for key, old in self.elements.items()},
            {key: _first_present(later.tape[key], old) for key, old in self.tape.items()},
            {key: _first_present(old, later.events[key]) for key, old in self.events.items()},
        )

    def carried_by_scan(self) -> "Records":
        """Returns the records that a scan combines from one iteration to the next."""
        return self._replace(elements={}, tape={})

    def stacked_by_scan(self) -> "Records":
        """Returns the records that a scan keeps for every iteration."""
        return self._replace(aggregates={}, events={})


def _layout_of(aggregates: Aggregates) -> tuple[object, ...]:
    """Returns a key that is equal for aggregates which can be concatenated."""
    layout = []
    for name, array in aggregates.items():
        aval = jax.typeof(array)
        layout.append((name, aval.shape[:-1], aval.sharding.spec[:-1]))
    return tuple(layout)


def _first_present(preferred: Record[_T], fallback: Record[_T]) -> Record[_T]:
    """Returns `preferred` on the shards where it is present, and `fallback` on the others."""
    is_present = preferred.is_present

    def choose(a: Array, b: Array) -> Array:
        return jnp.where(jnp.expand_dims(is_present, range(is_present.ndim, a.ndim)), a, b)

    return jax.tree.map(choose, preferred, fallback)
