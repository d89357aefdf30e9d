"""Moves rows to the devices that want them, and gradients back. Runs inside `shard_map`.

Each strategy can `fetch` the vectors of one device's wanted rows, and `apply` their gradients.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from oarlock.embedding import kernels
from oarlock.embedding._stack import Stack
from oarlock.embedding.kernels import Context, Entries, Segment, Storage
from oarlock.embedding.sharded._placement import Placement
from oarlock.embedding.sharded._routing import Routed
from oarlock.optim import RowwiseAdagrad

_NO_LIMIT = np.iinfo(np.int32).max


class Request(NamedTuple):
    """One device's part in an exchange."""

    routed: Routed
    #: The rows to send each owner at a time.
    capacity: int
    #: For an update: `wanted` with -1 for the rows that get no gradient, and their gradients.
    rows: Any = None
    grads: Any = None


class Replicated:
    """Every device has the whole stack, and applies everyone's gradients."""

    def __init__(self, stack: Stack, placement: Placement) -> None:
        self.kind, self.dim = stack.kind, stack.dim
        self.placement, self.grid = placement, placement.grid

    def fetch(self, storage: Storage, context: Context, request: Request) -> tuple[Array, Array]:
        return self._read(storage, context, request.routed.wanted)

    def apply(self, storage: Storage, context: Context, requests: Sequence[Request]) -> Storage:
        def write(storage: Storage, rows: Array, grads: Array) -> Storage:
            return self._write(storage, context, rows, grads)

        return self._deliver(requests, write, storage)

    def squared_gradient_norm(self, requests: Sequence[Request]) -> Array:
        def add(total: Array, rows: Array, grads: Array) -> Array:
            stack_rows = self.placement.rows
            return total + kernels.squared_gradient_norm(
                (Segment(0, rows.size, 0, stack_rows),),
                Entries(rows.ravel()),
                [grads.reshape(rows.size, -1)],
                stack_rows,
            )

        total = self._deliver(requests, add, jnp.zeros((), jnp.float32))
        # Only the first copy of a shard counts, so that all devices get the same bits.
        is_split = self.placement.strategy != "replicated"
        for axis in self.grid.copy_axes if is_split else self.grid.axes:
            total = jnp.where(lax.axis_index(axis) == 0, total, 0)
        return lax.psum(total, self.grid.axes)

    def _deliver(self, requests: Sequence[Request], receive: Any, carry: Any) -> Any:
        rows, grads = _joined(requests)
        total = self.placement.rows
        if total > self.grid.devices * len(rows):
            return receive(carry, *lax.all_gather((rows, grads), self.grid.axes))
        # The table is smaller than all devices' rows together. A last column counts the visits.
        counted = jnp.pad(grads, ((0, 0), (0, 1)), constant_values=1)
        dense = jnp.zeros((total, self.dim + 1), jnp.float32)
        dense = dense.at[jnp.where(rows < 0, total, rows)].add(counted, mode="drop")
        dense = lax.psum(dense, self.grid.axes)
        rows = jnp.where(dense[:, -1] > 0, jnp.arange(total, dtype=jnp.int32), -1)
        return receive(carry, rows, dense[:, :-1])

    def _read(self, storage: Storage, context: Context, rows: Array) -> tuple[Array, Array]:
        segments = (Segment(0, rows.size, 0, self.placement.rows),)
        (vectors,), fence = kernels.lookup(
            self.kind, segments, storage, context, Entries(rows.ravel())
        )
        return vectors.reshape(*rows.shape, -1), fence

    def _write(self, storage: Storage, context: Context, rows: Array, grads: Array) -> Storage:
        segments = (Segment(0, rows.size, 0, self.placement.rows),)
        grads = grads.reshape(rows.size, -1)
        return kernels.update(self.kind, segments, storage, context, Entries(rows.ravel()), [grads])

    def _with_copies(self, *received: Array) -> Sequence[Array]:
        if self.grid.copy_axes:
            received = lax.all_gather(received, self.grid.copy_axes)
        return received

    def _swap(self, array: Array) -> Array:
        """Sends `array[i]` to shard i; the result's `[i]` comes from shard i."""
        return lax.all_to_all(array, self.grid.axis, 0, 0, tiled=True)


class ByColumns(Replicated):
    """Every shard has some columns of each row, so it sees all ids."""

    def __init__(self, stack: Stack, placement: Placement) -> None:
        super().__init__(stack, placement)
        optimizer = self.kind.optimizer
        if type(optimizer) is RowwiseAdagrad:
            fields = {f.name: getattr(optimizer, f.name) for f in dataclasses.fields(optimizer)}
            optimizer = _SplitRowwiseAdagrad(**fields, axis=self.grid.axis, dim=self.dim)
            self.kind = dataclasses.replace(self.kind, optimizer=optimizer)
        elif any(slot.per_row for slot in stack.slots.values()):
            raise ValueError(
                f"Table {stack.tables[0].name!r}: {type(optimizer).__name__} keeps state for whole "
                'rows, so the table cannot be split by columns. Use sharding="rows".'
            )

    def fetch(self, storage: Storage, context: Context, request: Request) -> tuple[Array, Array]:
        everyones = lax.all_gather(request.routed.wanted, self.grid.axis)
        pieces, fence = self._read(storage, context, everyones)
        return lax.collapse(self._swap(pieces).swapaxes(0, 1), 1)[:, : self.dim], fence

    def _deliver(self, requests: Sequence[Request], receive: Any, carry: Any) -> Any:
        rows, grads = _joined(requests)
        shards, width = self.grid.shards, self.placement.width
        pieces = jnp.pad(grads, ((0, 0), (0, shards * width - self.dim))).reshape(-1, shards, width)
        everyones = lax.all_gather(rows, self.grid.axis)
        return receive(carry, *self._with_copies(everyones, self._swap(pieces.swapaxes(0, 1))))


class ByRows(Replicated):
    """Each row has one owner. Requests go in rounds of fixed size, and usually one is enough."""

    def fetch(self, storage: Storage, context: Context, request: Request) -> tuple[Array, Array]:
        wanted = request.routed.wanted

        def one_round(carry: tuple[Array, Array], sent: list[Array]) -> tuple[Array, Array]:
            asked = self._swap(wanted.at[sent[0]].get(mode="fill", fill_value=-1))
            vectors, fence = self._read(storage, context, asked)
            return carry[0].at[sent[0]].set(self._swap(vectors), mode="drop"), carry[1] | fence

        empty = jnp.zeros((len(wanted), self.dim), jnp.float32)
        return self._in_rounds([request], one_round, (empty, context.fence))

    def _deliver(self, requests: Sequence[Request], receive: Any, carry: Any) -> Any:
        def one_round(carry: Any, sent: list[Array]) -> Any:
            pairs = list(zip(requests, sent, strict=True))
            rows = [r.rows.at[at].get(mode="fill", fill_value=-1) for r, at in pairs]
            grads = [r.grads.at[at].get(mode="clip") for r, at in pairs]
            received = (self._swap(jnp.concatenate(parts, axis=1)) for parts in (rows, grads))
            return receive(carry, *self._with_copies(*received))

        return self._in_rounds(requests, one_round, carry)

    def _in_rounds(
        self, requests: Sequence[Request], one_round: Callable[[Any, list[Array]], Any], carry: Any
    ) -> Any:
        """Calls `one_round` with each request's [shards, capacity] positions in `wanted`.

        An owner takes only the rows below the first that some device could not fit. So all of a
        row's gradients arrive in the same round, and the optimizer sees their sum.
        """

        def step(state: tuple[Any, list[Array], Any]) -> tuple[Any, list[Array], Any]:
            _, cursors, carry = state
            pending = [_pending(r, cursor) for r, cursor in zip(requests, cursors, strict=True)]
            limits = jnp.stack([rows[:, -1] for _, rows in pending]).min(0)
            if not fits:
                limits = lax.pmin(limits, self.grid.axes)
            goes = [rows[:, :-1] < limits[:, None] for _, rows in pending]
            sent = [
                jnp.where(go, at[:, :-1], _NO_LIMIT)
                for go, (at, _) in zip(goes, pending, strict=True)
            ]
            cursors = [c + go.sum(1, jnp.int32) for c, go in zip(cursors, goes, strict=True)]
            return (limits < _NO_LIMIT).any(), cursors, one_round(carry, sent)

        fits = all(request.capacity >= len(request.routed.wanted) for request in requests)
        start = np.True_, [request.routed.starts[:-1] for request in requests], carry
        return (step(start) if fits else lax.while_loop(lambda state: state[0], step, start))[2]


STRATEGIES = {"replicated": Replicated, "columns": ByColumns, "rows": ByRows}


def _pending(request: Request, cursors: Array) -> tuple[Array, Array]:
    """For each owner, the next `capacity + 1` positions and their rows."""
    routed = request.routed
    positions = cursors[:, None] + jnp.arange(request.capacity + 1, dtype=jnp.int32)[None]
    rows = routed.wanted.at[positions].get(mode="clip")
    return positions, jnp.where(positions < routed.starts[1:, None], rows, _NO_LIMIT)


def _joined(requests: Sequence[Request]) -> tuple[Array, Array]:
    return jnp.concatenate([r.rows for r in requests]), jnp.concatenate([r.grads for r in requests])


@dataclasses.dataclass(frozen=True, kw_only=True)
class _SplitRowwiseAdagrad(RowwiseAdagrad):
    """Takes its mean over all shards' columns, which the C++ kernel cannot."""

    axis: str
    dim: int

    def _mean_square(self, g: Array) -> Array:
        columns = lax.axis_index(self.axis) * g.shape[1] + jnp.arange(g.shape[1])
        squares = jnp.where(columns[None] < self.dim, g * g, 0).sum(1, keepdims=True)
        return lax.psum(squares, self.axis) / self.dim
