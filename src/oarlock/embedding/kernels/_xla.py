"""The kernels as plain XLA operations, for GPUs, TPUs, exports and users' own rules."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from oarlock.embedding.kernels import _bits, _lines
from oarlock.embedding.kernels._types import Context, Entries, Kind, Segment, Storage
from oarlock.optim._base import by_row

_T = TypeVar("_T")
_BLOCK_ELEMENTS = 2**22


def lookup(
    kind: Kind, segments: Sequence[Segment], storage: Storage, context: Context, entries: Entries
) -> tuple[list[Array], Array]:
    def pool() -> Array:
        rows, bags, factors = _expand(segments, entries, len(storage.weights))
        vectors = settled(kind, take(storage, rows), context.clock)
        if kind.levels is not None:
            lower, upper, step = kind.levels
            level = jnp.floor((jnp.clip(vectors, lower, upper) - lower) / step + 0.5)
            vectors = level * step + lower
        vectors = jnp.where((rows < len(storage.weights))[:, None], vectors * factors, 0)
        if entries.offsets is None:
            return vectors
        return jax.ops.segment_sum(vectors, bags, len(entries.offsets) - 1, indices_are_sorted=True)

    pooled = _materialized(pool, context.fence)
    fence = context.fence & lax.bitcast_convert_type(pooled[0, 0], jnp.int32)
    return [pooled[s.first_bag : s.first_bag + s.bags] for s in segments], fence


def update(
    kind: Kind,
    segments: Sequence[Segment],
    storage: Storage,
    context: Context,
    entries: Entries,
    grads: Sequence[Array],
) -> Storage:
    assert kind.optimizer is not None
    touched = jnp.zeros(len(storage.weights), bool)
    if any(segment.bags for segment in segments):
        rows, sums = merge(segments, entries, grads, len(storage.weights))
        rows += context.fence
        storage = _step_listed_rows(kind, storage, context, rows, sums)
        touched = touched.at[rows].set(True, mode="drop")
    if kind.optimizer._moves_idle_rows:
        storage = _step_idle_rows(kind, storage, context, touched)
    return storage


def merge(
    segments: Sequence[Segment], entries: Entries, grads: Sequence[Array], stack_rows: int
) -> tuple[Array, Array]:
    """The distinct rows in rising order, padded with rows past the end, and their gradients."""
    rows, bags, factors = _expand(segments, entries, stack_rows)
    by_bag, end = [], 0
    for segment, grad in zip(segments, grads, strict=True):
        by_bag += [jnp.zeros((segment.first_bag - end, grad.shape[1]), jnp.float32), grad]
        end = segment.first_bag + segment.bags
    positions = jnp.arange(len(rows), dtype=jnp.int32)
    rows, order = lax.sort_key_val(rows, positions)
    terms = jnp.concatenate(by_bag).at[bags[order]].get(mode="clip") * factors[order]
    groups = jnp.cumsum(jnp.diff(rows, prepend=rows[:1]) != 0, dtype=jnp.int32)
    # Dropping the padding spares a GPU from adding all of it into one row.
    groups = jnp.where(rows < stack_rows, groups, len(rows))
    sums = jax.ops.segment_sum(terms, groups, len(rows), indices_are_sorted=True)
    return (stack_rows + positions).at[groups].set(rows, mode="drop"), sums


def squared_gradient_norm(
    segments: Sequence[Segment], entries: Entries, grads: Sequence[Array], stack_rows: int
) -> Array:
    """The sum of the squares of a stack's gradient, with each row's terms added up first."""
    if not any(segment.bags for segment in segments):
        return jnp.zeros((), jnp.float32)
    _, sums = merge(segments, entries, grads, stack_rows)
    return jnp.sum(sums * sums)


def counted_rows(segments: Sequence[Segment], entries: Entries, stack_rows: int) -> Array:
    """Which rows some entry of `segments` reads."""
    rows = _expand(segments, entries, stack_rows)[0]
    return jnp.zeros(stack_rows, bool).at[rows].set(True, mode="drop")


def written(
    kind: Kind,
    segments: Sequence[Segment],
    storage: Storage,
    context: Context,
    entries: Entries,
    grads: Sequence[Array],
) -> list[Array]:
    """The weights and slots of the rows that `entries` name, and zeros for padding."""
    if not any(segment.bags for segment in segments):
        return []
    rows = _expand(segments, entries, len(storage.weights))[0]
    part = take(storage, rows)
    arrays = _bits.widen(part.weights, kind.dtype), *part.slots.values()
    return [jnp.where(by_row(rows < len(storage.weights), x), x, 0) for x in arrays]


def take(storage: Storage, rows: Array) -> Storage:
    return _lines.map_arrays(lambda array: _lines.get(array, rows), storage)


def settled(kind: Kind, part: Storage, clock: Array | None) -> Array:
    """Some rows as float32, with the l2 decay that they have missed."""
    w = _bits.widen(part.weights, kind.dtype)
    if kind.optimizer is None or clock is None or part.stamps is None:
        return w
    elapsed = (clock[0] - part.stamps[:, :1]) + (clock[1] - part.stamps[:, 1:])
    return w + kind.optimizer._l2_change(w, part.slots, elapsed)


def _expand(
    segments: Sequence[Segment], entries: Entries, stack_rows: int
) -> tuple[Array, Array, Array]:
    """By entry: the row (`stack_rows` if it does not count), the bag, and [factor]."""
    size = len(entries.rows)
    bags = jnp.arange(size, dtype=jnp.int32)
    if entries.offsets is not None:
        starts = jnp.zeros(size, jnp.int32).at[entries.offsets].add(1, mode="drop")
        bags = jnp.cumsum(starts, dtype=jnp.int32) - 1
    first_bag, count, first_row, table_rows = np.array(segments, np.int32).T
    # Before the first segment this gives -1, which wraps to a segment that the bag is not in.
    owner = jnp.searchsorted(first_bag, bags, side="right", method="compare_all") - 1

    def within(values: Array, first: Any, length: Any) -> Array:
        return (values >= jnp.asarray(first)[owner]) & (values < jnp.asarray(first + length)[owner])

    counts = within(bags, first_bag, count) & within(entries.rows, first_row, table_rows)
    factors = jnp.ones(size, jnp.float32) if entries.weights is None else entries.weights
    if entries.scales is not None:
        factors = factors * entries.scales.at[bags].get(mode="clip")
    return jnp.where(counts, entries.rows, stack_rows), bags, factors[:, None]


def _step_rows(kind: Kind, part: Storage, context: Context, rows: Array, grads: Array) -> Storage:
    optimizer = kind.optimizer
    assert optimizer is not None
    h = optimizer._at(context.step)
    w = settled(kind, part, context.clock)
    change, slots = optimizer._change(w, grads, part.slots, h)
    w = optimizer._clip(w + change, h).astype(jnp.float32)
    if kind.dtype != jnp.float32:
        w = _bits.round_randomly(w, _bits.noise(context.seed, rows, w.shape[1]), kind.dtype)
    # This step's own decay stays pending, like that of any idle step after it.
    stamps = None if context.clock is None else jnp.broadcast_to(context.clock, (len(rows), 2))
    return Storage(w, slots, stamps)


def _step_listed_rows(
    kind: Kind, storage: Storage, context: Context, rows: Array, grads: Array
) -> Storage:
    def write(storage: Storage, rows: Array, grads: Array) -> Storage:
        new = _materialized(
            lambda: _step_rows(kind, take(storage, rows), context, rows, grads), context.fence
        )
        # Distinct padding rows past the end keep the promise of unique, sorted indices.
        return _lines.map_arrays(lambda old, part: _lines.put(old, rows, part), storage, new)

    # A large batch goes in blocks, which bounds the temporaries and skips most of the padding.
    blocks = math.gcd(len(rows), 8) if grads.size > 2 * _BLOCK_ELEMENTS else 1
    if blocks == 1:
        return write(storage, rows, grads)
    rows, grads = rows.reshape(blocks, -1), grads.reshape(blocks, -1, grads.shape[1])
    used = jnp.sum(rows[:, 0] < len(storage.weights))
    return lax.fori_loop(0, used, lambda i, storage: write(storage, rows[i], grads[i]), storage)


def _step_idle_rows(kind: Kind, storage: Storage, context: Context, touched: Array) -> Storage:
    """Give every untouched row a zero gradient, a block at a time so that it stays in place."""
    total, dim = storage.weights.shape
    size = min(total, max(1, min(_BLOCK_ELEMENTS // dim, max(total // 32, 1024))))

    def sweep(block: Array, storage: Storage) -> Storage:
        # The last block steps back to fit, and must skip the rows that it then repeats.
        start = jnp.minimum(block * size, total - size) + context.fence
        rows = start + jnp.arange(size, dtype=jnp.int32)
        idle = ~lax.dynamic_slice_in_dim(touched, start, size) & (rows >= block * size)

        def step() -> Storage:
            old = _lines.map_arrays(lambda x: _lines.get_run(x, start, size), storage)
            new = _step_rows(kind, old, context, rows, jnp.zeros((size, dim), jnp.float32))
            return jax.tree.map(lambda a, b: jnp.where(by_row(idle, a), a, b), new, old)

        return _lines.map_arrays(
            lambda whole, part: _lines.put_run(whole, start, part),
            storage,
            _materialized(step, context.fence),
        )

    return lax.fori_loop(np.int32(0), np.int32(-(-total // size)), sweep, storage)


def _materialized(compute: Callable[[], _T], fence: Array) -> _T:
    """`compute()`, finished before anything uses it.

    Otherwise XLA may fuse a read of the table into each of its users. Those reads are then not
    ordered before the write, and XLA keeps them correct by copying the whole table. The CPU
    compiler drops barriers before it fuses, but it cannot see through a branch.
    """
    traced_once = jax.jit(compute)

    def behind_branch() -> _T:
        shapes = jax.eval_shape(traced_once)
        return lax.cond(fence == 0, traced_once, lambda: jax.tree.map(jnp.zeros_like, shapes))

    return lax.platform_dependent(
        cpu=behind_branch, default=lambda: lax.optimization_barrier(traced_once())
    )
