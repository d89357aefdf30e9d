"""The time and memory of a stack of tables on one device, for each way of sharding it.

It follows `embedding/sharded/_exchange.py` step by step, with formulas in place of a trace, since
the planner tries thousands of placements.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from oarlock.cost.devices import Hardware
from oarlock.cost.rates import collective_s, table_usage, unit_seconds
from oarlock.cost.traffic import Popularity
from oarlock.embedding._layout import capacity_for, owners_for, padded, stored_width


@dataclass(frozen=True)
class Form:
    """What the tables of a stack have in common."""

    dim: int
    weight_bytes: int = 4
    #: The optimizer's float32 slots with a value for each weight, and its values for each row.
    slots: int = 0
    row_values: int = 0
    is_trained: bool = True
    #: Whether a lookup reads the slots too, as for l2; whether a step writes all rows.
    reads_slots: bool = False
    sweeps: bool = False
    #: Whether a CPU has C++ kernels for it, and whether its rule is known to allow "columns".
    is_native: bool = True
    splits: bool = True
    #: Tells apart what cannot be stacked for other reasons.
    family: Hashable = None

    def row_bytes(self, width: int) -> int:
        return width * (self.weight_bytes + 4 * self.slots) + 4 * self.row_values


@dataclass(frozen=True, eq=False)
class Load:
    """A table, and what each example asks of it."""

    name: str
    rows: int
    form: Form
    popularity: Popularity
    #: None leaves it to the planner.
    sharding: str | None = None
    bags: float = 1
    ids: float = 1
    #: The ids that come in bags of any length, which are padded together; and the places that the
    #: others take, for each example and on each device.
    loose_ids: float = 0
    places: float = 1
    reserved: int = 0


class Price(NamedTuple):
    """Of a step, on the busiest device."""

    tables_s: float = 0
    exchange_s: float = 0
    state_bytes: int = 0
    #: Ids, and the buffers of kernels and exchanges.
    work_bytes: int = 0
    #: What the collectives deliver.
    exchanged_bytes: int = 0

    @property
    def time_s(self) -> float:
        return self.tables_s + self.exchange_s

    @property
    def memory_bytes(self) -> int:
        return self.state_bytes + self.work_bytes


def total(prices: Sequence[Price]) -> Price:
    return Price(*map(sum, zip(*prices, strict=True)))


class Family:
    """Tables of one form. Those with the same strategy share a stack."""

    def __init__(
        self, loads: Sequence[Load], hardware: Hardware, batch: int, devices: int, shards: int
    ) -> None:
        """`batch` is one device's. Tables are split into `shards`, and copied beyond that."""
        self.loads, self.form = loads, loads[0].form
        self._hardware, self._devices, self._shards = hardware, devices, shards
        # Integers add up to the same on every machine.
        self._counts = np.array([self._count(load, batch) for load in loads], np.int64)

    def _count(self, load: Load, batch: int) -> "_Counts":
        ids = batch * load.ids
        return _Counts(
            load.rows,
            math.ceil(batch * load.bags),
            math.ceil(ids),
            math.ceil(batch * load.loose_ids),
            math.ceil(batch * load.places) + load.reserved,
            load.popularity.distinct(ids),
            load.popularity.distinct(ids * self._devices),
        )

    def price(self, shardings: Sequence[str]) -> Price:
        chosen = np.array(shardings)
        if self._devices == 1:
            return self._stack("alone", self._counts, chosen)
        stacks = {
            "replicated": chosen == "replicated",
            "columns": chosen == "columns",
            "rows": (chosen == "rows") | (chosen == "table"),
        }
        return total(
            [
                self._stack(k, self._counts[own], chosen[own])
                for k, own in stacks.items()
                if own.any()
            ]
        )

    def _stack(self, strategy: str, counts: np.ndarray, chosen: np.ndarray) -> Price:
        n, shards, dim = _Counts(*counts.sum(0).tolist()), self._shards, self.form.dim
        size = max(1, n.places + (padded(n.loose) if n.loose else 0))
        step = _Step(self.form, self._hardware, self._devices, shards)
        step.held = 4 * size + 8 * n.bags * (n.bags != size)
        if strategy == "alone":
            step.table(n.rows, dim, size, n.ids, n.bags, n.distinct)
            step.update(n.rows, dim, size, n.ids, n.bags, n.distinct)
            return step.price(n.rows, dim)
        step.pool(size, n.ids, n.bags, n.distinct)
        if strategy == "replicated":
            step.replicated(n, size)
            return step.price(n.rows, dim)
        if strategy == "columns":
            step.by_columns(n, size, width := -(-dim // shards))
            return step.price(n.rows, width)
        is_whole = chosen == "table"
        dealt, whole = counts[~is_whole], counts[is_whole]
        by_owner = np.zeros((shards if len(whole) else 1, counts.shape[1]), np.int64)
        np.add.at(by_owner, owners_for(whole[:, 0].tolist(), shards), whole)
        busiest = _Counts(*(by_owner.max(0) + dealt.sum(0) / shards).tolist())
        rows = int(by_owner[:, 0].max() + (-(-dealt[:, 0] // shards)).sum())
        capacity = capacity_for(size * busiest.bags / max(n.bags, 1), size)
        step.by_rows(busiest._replace(rows=rows), size, size if self.form.sweeps else capacity)
        return step.price(rows, dim)


class _Counts(NamedTuple):
    rows: int
    #: These are for one device's share of the batch.
    bags: int
    ids: int
    loose: int
    places: int
    distinct: int
    #: In the whole batch.
    touched: int


class _Step:
    """Adds up one stack's work. Every list has a fixed `size`, of which only some is used."""

    def __init__(self, form: Form, hardware: Hardware, devices: int, shards: int) -> None:
        self._form, self._hardware, self._devices, self._shards = form, hardware, devices, shards
        self._is_native = form.is_native and hardware.platform == "cpu"
        self._usage: dict[str, float] = defaultdict(float)
        self._exchange_s, self._exchanged, self._buffers, self._scratch = 0.0, 0, 0, 0
        self.held = 0

    def price(self, rows: int, width: int) -> Price:
        prices, platform = unit_seconds(self._hardware), self._hardware.platform
        return Price(
            sum(amount * prices[resource] for resource, amount in self._usage.items()),
            self._exchange_s,
            rows * self._form.row_bytes(stored_width(width, platform)),
            self.held + self._buffers + self._scratch,
            self._exchanged,
        )

    def pool(self, size: int, ids: int, bags: int, distinct: int) -> None:
        """Bags are pooled from the fetched rows, and their gradients are summed into such rows."""
        dim, plain = self._form.dim, Form(self._form.dim)
        self.held += 4 * size
        # Each stack has its own arrays of ids to pack and to move, so a second must pay its way.
        self._use(0, call=8)
        self._buffers += 4 * size * dim
        self._kernel(False, plain, size, dim, size, ids, bags, distinct)
        if self._form.is_trained:
            self._kernel(True, plain, size, dim, size, ids, bags, distinct)
            self._use(8, memory=12 * size * dim + 40 * size, index=2 * size)

    def replicated(self, n: _Counts, size: int) -> None:
        dim, devices = self._form.dim, self._devices
        self.table(n.rows, dim, size, n.distinct, size, n.distinct)
        if not self._form.is_trained:
            return
        if n.rows > devices * size:
            self._collective("all_gather", devices * size * 4, devices)
            self._buffers += self._collective("all_gather", devices * size * dim * 4, devices)
            everyones = devices * n.distinct
            self.update(n.rows, dim, devices * size, everyones, everyones, n.touched)
            return
        self._use(6, memory=4 * dim * (3 * size + 3 * n.rows), scatter=size * dim, index=size)
        self._buffers += 4 * size * dim + 2 * self._collective(
            "psum", n.rows * (dim + 1) * 4, devices
        )
        self.update(n.rows, dim, n.rows, n.touched, n.touched, n.touched)

    def by_columns(self, n: _Counts, size: int, width: int) -> None:
        shards = self._shards
        self.table(n.rows, width, shards * size, shards * n.distinct, shards * size, n.touched)
        for _ in range(1 + self._form.is_trained):
            self._collective("all_gather", shards * size * 4, shards)
            sent = self._collective("all_to_all", shards * size * width * 4, shards)
            self._use(3, memory=2 * sent, shuffle=sent // 4)
        self._buffers += 2 * sent + 4 * shards * size
        self._update_copies(n.rows, width, shards * size, self._devices * n.distinct, n.touched)

    def by_rows(self, owner: _Counts, size: int, capacity: int) -> None:
        dim, shards = self._form.dim, self._shards
        places = shards * capacity
        rounds = max(1, math.ceil(owner.distinct / capacity))
        asked, touched = shards * owner.distinct // rounds, owner.touched // rounds
        self._use(1, memory=4 * size * dim)
        for _ in range(rounds):
            self.table(owner.rows, dim, places, asked, places, touched)
            for moves in ("scatter", "gather")[: 1 + self._form.is_trained]:
                if capacity < size:
                    self._collective("pmin", 4 * shards, self._devices)
                self._collective("all_to_all", places * 4, shards)
                sent = self._collective("all_to_all", places * dim * 4, shards)
                self._use(12, memory=2 * sent + 40 * places, index=4 * places, **{moves: sent // 4})
            self._update_copies(owner.rows, dim, places, asked * self._devices // shards, touched)
        self._buffers += 2 * sent + 16 * places

    def table(self, rows: int, width: int, *sizes: int) -> None:
        form = self._form if self._form.reads_slots else Form(width, self._form.weight_bytes)
        self._kernel(False, form, rows, width, *sizes)

    def update(self, rows: int, width: int, *sizes: int) -> None:
        if self._form.is_trained:
            self._kernel(True, self._form, rows, width, *sizes)

    def _update_copies(self, rows: int, width: int, size: int, ids: int, distinct: int) -> None:
        copies = self._devices // self._shards
        if copies > 1 and self._form.is_trained:
            self._buffers += self._collective("all_gather", copies * size * (width + 1) * 4, copies)
        self.update(rows, width, copies * size, ids, ids, distinct)

    def _kernel(self, writes: bool, form: Form, rows: int, width: int, *sizes: int) -> None:
        size, ids, bags, distinct = sizes
        arrays, row_bytes = 1 + form.slots + (form.row_values > 0), form.row_bytes(width)
        swept = rows if writes and form.sweeps else 0
        is_far = rows * row_bytes > self._hardware.cache_bytes
        # Columns of a rule with state for whole rows need a sum over devices, which C++ cannot do.
        if self._is_native and not (writes and width < form.dim and not form.splits):
            rule = arrays, row_bytes, swept, form.reads_slots
            usage = table_usage(writes, ids, bags, distinct, width, *rule)
            self._use(1, **usage | {"row": usage["row"] * is_far})
            return
        vectors, stored = 4 * size * width, size * row_bytes
        self._use(0, row=size * arrays * (1 + writes) * is_far, index=size * (arrays + 4))
        if writes:
            moved = 5 * vectors + 4 * stored + 60 * size + 2 * swept * row_bytes
            self._use(18 + 2 * arrays, memory=moved, sort=size * (size - 1).bit_length())
            self._use(0, gather=size * width * (1 + arrays), scatter=size * width * (1 + arrays))
            self._scratch = max(self._scratch, vectors + max(vectors, stored) + 16 * size)
        else:
            is_pooled = bags != size
            moved = stored + vectors * (1 + 2 * is_pooled) + 8 * bags * width + 20 * size
            self._use(3 + 6 * is_pooled, memory=moved, gather=size * width * arrays)
            self._scratch = max(self._scratch, vectors)

    def _collective(self, name: str, size: int, devices: int) -> int:
        self._exchange_s += collective_s(self._hardware, name, size, devices)
        self._exchanged += size
        self._use(1, memory=2 * size)
        return size

    def _use(self, kernels: int, **amounts: float) -> None:
        self._usage["kernel"] += kernels
        for resource, amount in amounts.items():
            self._usage[resource] += amount
