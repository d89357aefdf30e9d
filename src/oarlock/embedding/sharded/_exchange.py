"""Moves rows to the devices that need them, and their gradients back. Runs inside `shard_map`.

There is one `Exchange` for each strategy. It only moves data: what a shard does with the rows that
it is asked for, or with the gradients that it receives, is passed in as a function.
"""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from oarlock.embedding._mesh import TableMesh
from oarlock.embedding.sharded._placement import Placement

_Carry = TypeVar("_Carry")
#: It is past the end of any array, and above every row.
_NOWHERE = np.iinfo(np.int32).max


class Request(NamedTuple):
    """The rows that one device needs for its share of a batch."""

    #: int32 [size]: distinct rows within their shard, by shard and then rising, padded with -1.
    rows: Array
    #: int32 [shards + 1]: where the rows of each shard start.
    shard_offsets: Array
    #: The most rows to send to one shard in a round.
    capacity: int
    #: For a keyed stack, the key batch that is sent in place of `rows`. Those are then the keys'
    #: buckets, and may repeat.
    keys: Array | None = None


class RowGradients(NamedTuple):
    """One device's gradients for the rows of a request."""

    request: Request
    #: The request's rows or keys, with -1 for those that get no gradient.
    rows: Array
    #: float32 [size, dim]: the sum of each row's gradients on this device.
    grads: Array


#: Reads this shard's rows, given in any shape. It returns [*shape, width] vectors and a fence.
Read: TypeAlias = Callable[[Array], tuple[Array, Array]]
#: Takes a carry, rows of this shard in any shape, and their [*shape, width] gradients, and returns
#: the next carry. Rows may repeat, and are -1 where there is nothing.
Receive: TypeAlias = Callable[[_Carry, Array, Array], _Carry]


class Exchange(Protocol):
    """The communication of one sharding strategy. All devices call each method together."""

    def fetch(self, request: Request, read: Read, fence: Array) -> tuple[Array, Array]:
        """Returns the [size, dim] vectors of the request's rows, and a fence for all reads."""

    def deliver(
        self, parts: Sequence[RowGradients], receive: Receive[_Carry], carry: _Carry
    ) -> _Carry:
        """Passes every device's gradients to `receive`, on each device that holds their rows.

        `receive` may be called several times, but all gradients of one row arrive in one call.
        """


class ReplicatedExchange:
    """Every device has the whole stack, so it reads locally and receives everyone's gradients."""

    def __init__(self, placement: Placement, dim: int) -> None:
        self._mesh = placement.mesh
        self._stack_rows = placement.rows
        self._dim = dim

    def fetch(self, request: Request, read: Read, fence: Array) -> tuple[Array, Array]:
        return read(request.rows)

    def deliver(
        self, parts: Sequence[RowGradients], receive: Receive[_Carry], carry: _Carry
    ) -> _Carry:
        rows, grads = _concatenate(parts)
        stack_rows = self._stack_rows
        if stack_rows > self._mesh.num_devices * len(rows):
            return receive(carry, *lax.all_gather((rows, grads), self._mesh.all_axes))
        # The stack is smaller than all devices' lists together, so summing it whole moves less. An
        # extra column counts each row's gradients, since their sum may be zero.
        counted = jnp.pad(grads, ((0, 0), (0, 1)), constant_values=1)
        dense = jnp.zeros((stack_rows, self._dim + 1), jnp.float32)
        dense = dense.at[jnp.where(rows < 0, stack_rows, rows)].add(counted, mode="drop")
        dense = lax.psum(dense, self._mesh.all_axes)
        rows = jnp.where(dense[:, -1] > 0, jnp.arange(stack_rows, dtype=jnp.int32), -1)
        return receive(carry, rows, dense[:, :-1])


class ColumnExchange:
    """Every shard has some columns of each row, so it sees the rows of all devices."""

    def __init__(self, placement: Placement, dim: int) -> None:
        self._mesh = placement.mesh
        self._width = placement.width
        self._dim = dim

    def fetch(self, request: Request, read: Read, fence: Array) -> tuple[Array, Array]:
        pieces, fence = read(lax.all_gather(request.rows, self._mesh.axis))
        # [shards, size, width] becomes [size, shards * width], and then loses its padding.
        pieces = _all_to_all(pieces, self._mesh)
        return lax.collapse(pieces.swapaxes(0, 1), 1)[:, : self._dim], fence

    def deliver(
        self, parts: Sequence[RowGradients], receive: Receive[_Carry], carry: _Carry
    ) -> _Carry:
        rows, grads = _concatenate(parts)
        num_shards = self._mesh.num_shards
        padded = jnp.pad(grads, ((0, 0), (0, num_shards * self._width - self._dim)))
        pieces = padded.reshape(-1, num_shards, self._width)
        all_rows = lax.all_gather(rows, self._mesh.axis)
        pieces = _all_to_all(pieces.swapaxes(0, 1), self._mesh)
        return receive(carry, *_gather_from_copies(all_rows, pieces, self._mesh))


class RowExchange:
    """Each row is on one shard. Rows travel in rounds of a fixed size, usually just one."""

    def __init__(self, mesh: TableMesh, dim: int) -> None:
        self._mesh = mesh
        self._dim = dim

    def fetch(self, request: Request, read: Read, fence: Array) -> tuple[Array, Array]:
        def one_round(carry: tuple[Array, Array], sent: list[Array]) -> tuple[Array, Array]:
            fetched, fence = carry
            (positions,) = sent
            asked = request.rows if request.keys is None else request.keys
            rows = asked.at[positions].get(mode="fill", fill_value=-1)
            vectors, new_fence = read(_all_to_all(rows, self._mesh))
            vectors = _all_to_all(vectors, self._mesh)
            return fetched.at[positions].set(vectors, mode="drop"), fence | new_fence

        fetched = jnp.zeros((len(request.rows), self._dim), jnp.float32)
        return self._in_rounds([request], one_round, (fetched, fence))

    def deliver(
        self, parts: Sequence[RowGradients], receive: Receive[_Carry], carry: _Carry
    ) -> _Carry:
        def one_round(carry: _Carry, sent: list[Array]) -> _Carry:
            pairs = list(zip(parts, sent, strict=True))
            rows = [part.rows.at[at].get(mode="fill", fill_value=-1) for part, at in pairs]
            grads = [part.grads.at[at].get(mode="clip") for part, at in pairs]
            received_rows = _all_to_all(jnp.concatenate(rows, axis=1), self._mesh)
            received_grads = _all_to_all(jnp.concatenate(grads, axis=1), self._mesh)
            return receive(carry, *_gather_from_copies(received_rows, received_grads, self._mesh))

        return self._in_rounds([part.request for part in parts], one_round, carry)

    def _in_rounds(
        self,
        requests: Sequence[Request],
        one_round: Callable[[_Carry, list[Array]], _Carry],
        carry: _Carry,
    ) -> _Carry:
        """Calls `one_round` until every row of every request has been sent.

        It gets the carry and, for each request, the [shards, capacity] positions of the rows to
        send to each shard, with `_NOWHERE` in the unused places.

        In a round, a shard takes only the rows below the first that some device could not fit. So
        all of a row's gradients arrive in the same round, and the optimizer sees their sum.
        """
        needs_one_round = all(request.capacity >= len(request.rows) for request in requests)

        def advance(progress: _Progress[_Carry]) -> _Progress[_Carry]:
            windows = [
                _next_window(request, cursors)
                for request, cursors in zip(requests, progress.cursors, strict=True)
            ]
            # For each shard, the lowest row that does not fit in this round.
            limits = jnp.stack([window.rows[:, -1] for window in windows]).min(0)
            if not needs_one_round:
                limits = lax.pmin(limits, self._mesh.all_axes)
            sent = []
            next_cursors = []
            for window, cursors in zip(windows, progress.cursors, strict=True):
                is_sent = window.rows[:, :-1] < limits[:, None]
                # A bucket that alone fills the window goes in several rounds, or it never would.
                is_filled = (window.rows[:, 0] == window.rows[:, -1]) & (limits < _NOWHERE)
                is_sent |= (is_filled & (window.rows[:, 0] == limits))[:, None]
                sent.append(jnp.where(is_sent, window.positions[:, :-1], _NOWHERE))
                next_cursors.append(cursors + is_sent.sum(1, jnp.int32))
            has_more = (limits < _NOWHERE).any()
            return _Progress(has_more, next_cursors, one_round(progress.carry, sent))

        start = _Progress(np.True_, [request.shard_offsets[:-1] for request in requests], carry)
        if needs_one_round:
            return advance(start).carry
        return lax.while_loop(lambda progress: progress.has_more, advance, start).carry


#: By strategy, what makes an exchange from a stack's placement and the width of its whole rows.
EXCHANGES: dict[str, Callable[[Placement, int], Exchange]] = {
    "replicated": ReplicatedExchange,
    "columns": ColumnExchange,
    "rows": lambda placement, dim: RowExchange(placement.mesh, dim),
}


class _Progress(NamedTuple, Generic[_Carry]):
    """The state of the loop over rounds."""

    #: Whether any device has rows left to send. All devices agree on it.
    has_more: Array | np.bool_
    #: For each request, int32 [shards]: the position of the next row to send to each shard.
    cursors: list[Array]
    carry: _Carry


class _Window(NamedTuple):
    """For each shard, a request's next `capacity` rows and the first that would not fit."""

    #: Both are int32 [shards, capacity + 1]. Past a shard's last row, `rows` is `_NOWHERE`.
    positions: Array
    rows: Array


def _next_window(request: Request, cursors: Array) -> _Window:
    positions = cursors[:, None] + jnp.arange(request.capacity + 1, dtype=jnp.int32)[None]
    rows = request.rows.at[positions].get(mode="clip")
    is_of_shard = positions < request.shard_offsets[1:, None]
    return _Window(positions, jnp.where(is_of_shard, rows, _NOWHERE))


def _concatenate(parts: Sequence[RowGradients]) -> tuple[Array, Array]:
    rows = jnp.concatenate([part.rows for part in parts])
    return rows, jnp.concatenate([part.grads for part in parts])


def _all_to_all(array: Array, mesh: TableMesh) -> Array:
    """Sends `array[i]` to shard i. Item i of the result comes from shard i."""
    return lax.all_to_all(array, mesh.axis, 0, 0, tiled=True)


def _gather_from_copies(rows: Array, grads: Array, mesh: TableMesh) -> tuple[Array, Array]:
    """Adds what the other copies of this shard have received, so that all take the same step."""
    if not mesh.copy_axes:
        return rows, grads
    return lax.all_gather((rows, grads), mesh.copy_axes)
