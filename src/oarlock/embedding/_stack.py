"""Groups tables into stacks.

A stack is a set of like tables that are stored one below the other in the same arrays. However
many tables and features it has, it takes one kernel call for a lookup and one for an update.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from oarlock.embedding._specs import MAX_ROWS, Feature, Table
from oarlock.embedding.kernels import Levels, StackConfig, TableKernels
from oarlock.optim import Optimizer, Slot


@dataclass(eq=False)
class Stack:
    """Tables of one width, type, optimizer and quantization, with consecutive ranges of rows."""

    config: StackConfig
    dim: int
    #: The rows of all of its tables together.
    rows: int = 0
    tables: list[Table] = field(default_factory=list)
    #: By table name, the row of the stack that holds the table's id 0.
    first_rows: dict[str, int] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """The name of its first table, which stands for the stack in profiles and errors."""
        return self.tables[0].name

    @property
    def is_keyed(self) -> bool:
        """Whether its tables have keys. Either all have or none has."""
        return self.tables[0].keys is not None

    @property
    def slots(self) -> dict[str, Slot]:
        """The optimizer's slots by name."""
        return {} if self.config.optimizer is None else self.config.optimizer.slots()

    def append(self, table: Table) -> None:
        """Puts a table below those that the stack has."""
        self.tables.append(table)
        self.first_rows[table.name] = self.rows
        self.rows += table.rows

    def signature(self) -> tuple[object, ...]:
        """Returns a value that is equal for two stacks whose arrays mean the same."""
        config = self.config
        slots = {name: slot.per_row for name, slot in self.slots.items()}
        return self.rows, self.dim, config.dtype.name, slots, config.has_l2, self.first_rows


def distinct_tables(features: Mapping[str, Feature]) -> list[Table]:
    """Lists the features' tables by name, so that the state does not depend on their order.

    Raises:
        ValueError: If two different tables have the same name.
    """
    first_readers: dict[str, str] = {}
    for name, feature in features.items():
        first = first_readers.setdefault(feature.table.name, name)
        if features[first].table != feature.table:
            raise ValueError(
                f"Features {first!r} and {name!r} read two different tables that are both named "
                f"{feature.table.name!r}. Rename one, or give both features the same Table."
            )
    return [features[reader].table for _, reader in sorted(first_readers.items())]


def stack_tables(
    tables: Iterable[Table],
    backends: tuple[TableKernels, ...] = (),
    strategies: Mapping[str, str] | None = None,
) -> list[Stack]:
    """Puts each table into the first stack of its kind that has room for it.

    Args:
        tables: The tables, in the order in which they are stacked.
        backends: The kernels that the stacks prefer.
        strategies: By table name, how a mesh holds it. Tables that differ in this are kept apart.
    """

    def traits(table: Table) -> tuple[object, ...]:
        strategy = None if strategies is None else strategies[table.name]
        # The new rows of a keyed stack are drawn together, and an initializer may read the rows.
        new_rows = table.keys and (table.initializer, table.initializer and table.rows)
        return table.dim, table.dtype, table.optimizer, table.quantization, strategy, new_rows

    stacks: list[Stack] = []
    for table in tables:
        for stack in stacks:
            if traits(stack.tables[0]) == traits(table) and stack.rows + table.rows <= MAX_ROWS:
                break
        else:
            stack = Stack(_config_for(table, backends), table.dim)
            stacks.append(stack)
        stack.append(table)
    return stacks


def _config_for(table: Table, backends: tuple[TableKernels, ...]) -> StackConfig:
    optimizer = table.optimizer if isinstance(table.optimizer, Optimizer) else None
    return StackConfig(np.dtype(table.dtype), optimizer, quantization_levels(table), backends)


def quantization_levels(table: Table) -> Levels | None:
    """The levels that a table's rows are rounded to, or None if it is not quantized."""
    if table.quantization is None:
        return None
    lower = table.quantization.lower
    upper = table.quantization.upper
    return Levels(lower, upper, (upper - lower) / (table.quantization.num_buckets - 1))
