"""Groups tables into stacks, each of which is one array and one kernel call."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from oarlock.embedding._specs import MAX_ROWS, Feature, Table
from oarlock.embedding.kernels import Kind
from oarlock.optim import Optimizer, Slot


@dataclass(eq=False)
class Stack:
    kind: Kind
    dim: int
    rows: int = 0
    tables: list[Table] = field(default_factory=list)
    #: By table name.
    first_rows: dict[str, int] = field(default_factory=dict)

    @property
    def slots(self) -> dict[str, Slot]:
        return {} if self.kind.optimizer is None else self.kind.optimizer.slots()


def distinct_tables(features: Mapping[str, Feature]) -> list[Table]:
    """In name order, so that the state does not depend on the order of the features."""
    readers: dict[str, str] = {}
    for name, feature in features.items():
        first = readers.setdefault(feature.table.name, name)
        if features[first].table != feature.table:
            raise ValueError(
                f"Features {first!r} and {name!r} read two different tables that are both named "
                f"{feature.table.name!r}. Rename one, or give both features the same Table."
            )
    return [features[reader].table for _, reader in sorted(readers.items())]


def stack_tables(
    tables: Iterable[Table], native: bool, strategy: Callable[[Table], str] = lambda table: ""
) -> list[Stack]:
    """Tables share a stack if they agree in their traits and in how a mesh holds them."""

    def traits(table: Table) -> tuple[Any, ...]:
        return table.dim, table.dtype, table.optimizer, table.quantization, strategy(table)

    stacks: list[Stack] = []
    for table in tables:
        fitting = (
            stack
            for stack in stacks
            if traits(stack.tables[0]) == traits(table) and stack.rows + table.rows <= MAX_ROWS
        )
        stack = next(fitting, None)
        if stack is None:
            stack = Stack(_kind(table, native), table.dim)
            stacks.append(stack)
        stack.tables.append(table)
        stack.first_rows[table.name] = stack.rows
        stack.rows += table.rows
    return stacks


def _kind(table: Table, native: bool) -> Kind:
    optimizer = table.optimizer if isinstance(table.optimizer, Optimizer) else None
    q = table.quantization
    levels = None if q is None else (q.lower, q.upper, (q.upper - q.lower) / (q.num_buckets - 1))
    return Kind(table.dtype, optimizer, levels, native)
