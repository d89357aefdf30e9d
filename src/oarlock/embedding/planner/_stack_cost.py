"""The time and memory of one stack's lookup and update on one device, for each strategy.

It follows `embedding/sharded` step by step. It has formulas in place of a trace, because the
planner prices thousands of placements. Their constants count the operations and the bytes of the
programs that XLA makes; `benchmarks/cost_planner.py` compares the results with measured steps.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from oarlock._base.arithmetic import ceil_div
from oarlock.cost.devices import Hardware
from oarlock.cost.rates import collective_s, table_usage, unit_seconds
from oarlock.embedding._layout import padded_size, stored_width
from oarlock.embedding.planner._workload import TableTraits


class Cost(NamedTuple):
    """What some tables cost in a step, on the busiest device."""

    #: The time of lookups and updates, and that of collectives.
    tables_s: float = 0
    exchange_s: float = 0
    #: Weights and optimizer state.
    state_bytes: int = 0
    #: Ids, and the buffers of kernels and exchanges.
    buffer_bytes: int = 0

    @property
    def time_s(self) -> float:
        return self.tables_s + self.exchange_s

    @property
    def memory_bytes(self) -> int:
        return self.state_bytes + self.buffer_bytes


def total_cost(costs: Sequence[Cost]) -> Cost:
    return Cost(*(sum(column) for column in zip(*costs, strict=True)))


class Counts(NamedTuple):
    """The size of some tables, and of one device's share of their batch."""

    rows: int
    bags: int
    ids: int
    #: The ids in bags of any length, whose total is padded; and the entries that all others take.
    ragged_ids: int
    fixed_entries: int
    distinct_ids: int
    #: The distinct ids in the batch of all devices together.
    global_distinct_ids: int

    @property
    def entries(self) -> int:
        """The length of the device's list of ids, with its padding."""
        padded = padded_size(self.ragged_ids) if self.ragged_ids else 0
        return max(1, self.fixed_entries + padded)


class _Call(NamedTuple):
    """The sizes of one kernel call."""

    #: The shape of the array that it works on.
    rows: int
    width: int
    #: The length of its list of ids, and how many of those are not padding.
    entries: int
    ids: int
    bags: int
    distinct_ids: int


class StackEstimate:
    """Adds up the work of one stack. Make one for each estimate, and call one public method.

    Args:
        traits: Of the stack's tables.
        counts: Their total.
        hardware: One device.
        devices: How many share the batch.
        shards: How many of those share the tables. The others hold copies.
    """

    def __init__(
        self, traits: TableTraits, counts: Counts, hardware: Hardware, devices: int, shards: int
    ) -> None:
        self._traits = traits
        self._counts = counts
        self._hardware = hardware
        self._devices = devices
        self._shards = shards
        self._entries = counts.entries
        #: By the resources of `cost.rates`, how much of each the step uses.
        self._usage: dict[str, float] = defaultdict(float)
        self._exchange_s = 0.0
        #: What stays allocated through the step. It starts with the ids, and for bags their
        #: offsets and scales.
        self._buffer_bytes = 4 * self._entries
        if counts.bags != self._entries:
            self._buffer_bytes += 8 * counts.bags
        #: The temporaries of the largest kernel. They are freed before the next one runs.
        self._scratch_bytes = 0

    def on_one_device(self) -> Cost:
        """The cost without a mesh."""
        call = self._batch_call(self._counts.rows)
        self._lookup(call)
        self._update(call)
        return self._cost(call.rows, call.width)

    def replicated(self) -> Cost:
        """The cost if every device has the whole stack."""
        counts = self._counts
        entries = self._entries
        dim = self._traits.dim
        self._pool_locally()
        distinct = counts.distinct_ids
        self._lookup(_Call(counts.rows, dim, entries, distinct, entries, distinct))
        if self._traits.is_trained:
            if counts.rows > self._devices * entries:
                self._update_from_gathered_lists()
            else:
                self._update_from_dense_sum()
        return self._cost(counts.rows, dim)

    def by_columns(self) -> Cost:
        """The cost if every shard has some columns of each row."""
        counts = self._counts
        width = ceil_div(self._traits.dim, self._shards)
        entries = self._shards * self._entries
        touched = counts.global_distinct_ids
        self._pool_locally()
        ids = self._shards * counts.distinct_ids
        self._lookup(_Call(counts.rows, width, entries, ids, entries, touched))
        sent_bytes = 4 * entries * width
        # Vectors travel one way, and gradients the other.
        for _ in range(2 if self._traits.is_trained else 1):
            self._collective("all_gather", 4 * entries, self._shards)
            self._collective("all_to_all", sent_bytes, self._shards)
            self._use(kernel=3, memory=2 * sent_bytes, shuffle=sent_bytes // 4)
        self._buffer_bytes += 2 * sent_bytes + 4 * entries
        ids = self._devices * counts.distinct_ids
        self._update_all_copies(_Call(counts.rows, width, entries, ids, ids, touched))
        return self._cost(counts.rows, width)

    def by_rows(self, busiest: Counts, capacity: int) -> Cost:
        """The cost if each row is on one shard.

        Args:
            busiest: The largest part of each of the counts that falls to any one shard.
            capacity: The most rows that a device sends to a shard in a round.
        """
        dim = self._traits.dim
        shards = self._shards
        entries = shards * capacity
        sent_bytes = 4 * entries * dim
        rounds = max(1, math.ceil(busiest.distinct_ids / capacity))
        requested = shards * busiest.distinct_ids // rounds
        received = requested * self._devices // shards
        touched = busiest.global_distinct_ids // rounds
        # Fetched vectors are scattered into place, and gradients are gathered to be sent.
        moves = ("scatter", "gather") if self._traits.is_trained else ("scatter",)

        self._pool_locally()
        self._use(kernel=1, memory=4 * self._entries * dim)
        for _ in range(rounds):
            self._lookup(_Call(busiest.rows, dim, entries, requested, entries, touched))
            for move in moves:
                if capacity < self._entries:
                    self._collective("pmin", 4 * shards, self._devices)
                self._collective("all_to_all", 4 * entries, shards)
                self._collective("all_to_all", sent_bytes, shards)
                self._use(kernel=12, memory=2 * sent_bytes + 40 * entries, index=4 * entries)
                self._usage[move] += sent_bytes // 4
            self._update_all_copies(_Call(busiest.rows, dim, entries, received, received, touched))
        self._buffer_bytes += 2 * sent_bytes + 16 * entries
        return self._cost(busiest.rows, dim)

    def _cost(self, rows: int, width: int) -> Cost:
        """Prices what has been added up, for a shard of this shape."""
        prices = unit_seconds(self._hardware)
        return Cost(
            tables_s=sum(amount * prices[resource] for resource, amount in self._usage.items()),
            exchange_s=self._exchange_s,
            state_bytes=rows * self._traits.row_bytes(stored_width(width, self._hardware.platform)),
            buffer_bytes=self._buffer_bytes + self._scratch_bytes,
        )

    def _batch_call(self, rows: int) -> _Call:
        """The call that takes the device's own bags, on a table of `rows` whole rows."""
        counts = self._counts
        dim = self._traits.dim
        return _Call(rows, dim, self._entries, counts.ids, counts.bags, counts.distinct_ids)

    def _pool_locally(self) -> None:
        """Adds the pooling of bags from fetched rows, and the summing of gradients into such."""
        entries = self._entries
        dim = self._traits.dim
        # The list of distinct rows, and their vectors.
        self._buffer_bytes += 4 * entries + 4 * entries * dim
        # Each stack has its own arrays of ids to pack and to move, so a second must pay its way.
        self._use(kernel=0, call=8)
        call = self._batch_call(rows=entries)
        self._kernel(TableTraits(dim), call, writes=False)
        if self._traits.is_trained:
            self._kernel(TableTraits(dim), call, writes=True)
            self._use(kernel=8, memory=12 * entries * dim + 40 * entries, index=2 * entries)

    def _update_from_gathered_lists(self) -> None:
        """Adds the update of a large replicated stack, from the rows of every device."""
        counts = self._counts
        dim = self._traits.dim
        entries = self._devices * self._entries
        self._collective("all_gather", 4 * entries, self._devices)
        self._collective("all_gather", 4 * entries * dim, self._devices)
        self._buffer_bytes += 4 * entries * dim
        ids = self._devices * counts.distinct_ids
        self._update(_Call(counts.rows, dim, entries, ids, ids, counts.global_distinct_ids))

    def _update_from_dense_sum(self) -> None:
        """Adds the update of a small replicated stack, whose whole gradient is summed."""
        rows = self._counts.rows
        entries = self._entries
        dim = self._traits.dim
        self._use(
            kernel=6, memory=12 * dim * (entries + rows), scatter=entries * dim, index=entries
        )
        summed_bytes = 4 * rows * (dim + 1)
        self._collective("psum", summed_bytes, self._devices)
        self._buffer_bytes += 4 * entries * dim + 2 * summed_bytes
        touched = self._counts.global_distinct_ids
        self._update(_Call(rows, dim, rows, touched, touched, touched))

    def _update_all_copies(self, call: _Call) -> None:
        """Adds a shard's update, after it has gathered the entries that its copies received."""
        copies = self._devices // self._shards
        if copies > 1 and self._traits.is_trained:
            gathered_bytes = 4 * copies * call.entries * (call.width + 1)
            self._collective("all_gather", gathered_bytes, copies)
            self._buffer_bytes += gathered_bytes
        self._update(call._replace(entries=copies * call.entries))

    def _lookup(self, call: _Call) -> None:
        weights_only = TableTraits(call.width, self._traits.weight_bytes)
        self._kernel(self._traits if self._traits.has_l2 else weights_only, call, writes=False)

    def _update(self, call: _Call) -> None:
        if self._traits.is_trained:
            self._kernel(self._traits, call, writes=True)

    def _kernel(self, used: TableTraits, call: _Call, *, writes: bool) -> None:
        """Adds a lookup or an update that uses the arrays which `used` describes."""
        arrays = 1 + used.full_slots + (1 if used.per_row_values else 0)
        row_bytes = used.row_bytes(call.width)
        swept_rows = call.rows if writes and used.updates_idle_rows else 0
        # Finding a row costs extra only in a table that is larger than the cache.
        is_cached = call.rows * row_bytes <= self._hardware.cache_bytes
        # A rule that needs whole rows must sum over the shards of columns, which C++ cannot do.
        needs_collective = writes and call.width < used.dim and not used.is_elementwise
        if self._traits.is_native and self._hardware.platform == "cpu" and not needs_collective:
            usage = table_usage(
                writes,
                call.ids,
                call.bags,
                call.distinct_ids,
                call.width,
                arrays,
                row_bytes,
                swept_rows,
                used.has_l2,
            )
            if is_cached:
                usage["row"] = 0
            self._use(kernel=1, **usage)
            return
        # XLA works on every entry, padding included. An update reads each row and writes it.
        row_accesses = 0 if is_cached else call.entries * arrays * (2 if writes else 1)
        self._use(kernel=0, row=row_accesses, index=call.entries * (arrays + 4))
        if writes:
            self._xla_update(call, arrays, row_bytes, swept_rows)
        else:
            self._xla_lookup(call, arrays, row_bytes)

    def _xla_lookup(self, call: _Call, arrays: int, row_bytes: int) -> None:
        vector_bytes = 4 * call.entries * call.width
        moved_bytes = call.entries * (row_bytes + 20) + vector_bytes + 8 * call.bags * call.width
        kernels = 3
        if call.bags != call.entries:
            # Pooling writes and reads the vectors once more.
            moved_bytes += 2 * vector_bytes
            kernels += 6
        self._use(kernel=kernels, memory=moved_bytes, gather=call.entries * call.width * arrays)
        self._scratch_bytes = max(self._scratch_bytes, vector_bytes)

    def _xla_update(self, call: _Call, arrays: int, row_bytes: int, swept_rows: int) -> None:
        entries = call.entries
        vector_bytes = 4 * entries * call.width
        stored_bytes = entries * row_bytes
        elements = entries * call.width * (1 + arrays)
        self._use(
            kernel=18 + 2 * arrays,
            memory=5 * vector_bytes + 4 * stored_bytes + 60 * entries + 2 * swept_rows * row_bytes,
            sort=entries * (entries - 1).bit_length(),
            gather=elements,
            scatter=elements,
        )
        scratch_bytes = vector_bytes + max(vector_bytes, stored_bytes) + 16 * entries
        self._scratch_bytes = max(self._scratch_bytes, scratch_bytes)

    def _collective(self, name: str, size_bytes: int, devices: int) -> None:
        self._exchange_s += collective_s(self._hardware, name, size_bytes, devices)
        self._use(kernel=1, memory=2 * size_bytes)

    def _use(self, **amounts: float) -> None:
        """Adds amounts of resources, by name. "kernel" counts the operations that are launched."""
        for resource, amount in amounts.items():
            self._usage[resource] += amount
