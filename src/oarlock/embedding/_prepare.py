"""Turns a batch of raw ids into the flat arrays that the kernels read. Runs on the host."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from oarlock._compat import is_traced
from oarlock.embedding._bags import Bags, checked_bags, integers, invalid_ids
from oarlock.embedding._specs import MAX_IDS, Feature
from oarlock.embedding._stack import Stack
from oarlock.embedding.kernels import Entries

#: A feature's name, and the shape of its vectors without `dim`.
Member = tuple[str, tuple[int, ...]]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Ids:
    """A prepared batch: an opaque pytree with three readable properties, all by feature name."""

    _entries: list[Entries | None]
    _lengths: dict[str, Any]
    _counts: Any
    _members: tuple[tuple[Member, ...], ...] = field(metadata={"static": True})
    _layout: str = field(metadata={"static": True})

    @property
    def sequence_lengths(self) -> dict[str, jax.Array]:
        """For each sequence feature, how many positions of each sequence hold an id."""
        return dict(self._lengths)

    @property
    def invalid_counts(self) -> dict[str, jax.Array]:
        """How many ids lay outside their table."""
        return self._count(0)

    @property
    def truncated_counts(self) -> dict[str, jax.Array]:
        """How many ids were cut off the end of sequences."""
        return self._count(1)

    def _count(self, column: int) -> dict[str, jax.Array]:
        names = [name for members in self._members for name, _ in members]
        return {name: self._counts[..., i, column] for i, name in enumerate(names)}


class Flat(NamedTuple):
    """One feature's checked ids."""

    shape: tuple[int, ...]
    values: NDArray[Any]
    #: Where `values` hold nothing to look up, or None.
    blank: NDArray[np.bool_] | None = None
    #: None when every bag is one id.
    lengths: NDArray[np.int64] | None = None
    weights: NDArray[np.float32] | None = None
    sequence_lengths: NDArray[np.int32] | None = None
    invalid: int = 0
    truncated: int = 0


def prepare(
    stacks: Sequence[Stack], features: Mapping[str, Feature], inputs: Mapping[str, Any], layout: str
) -> Ids:
    """An Ids of NumPy arrays, for the features that `inputs` has."""
    entries, members, counts, lengths = [], [], [], {}
    for stack in stacks:
        flats = {
            name: flatten(name, feature, inputs[name])
            for name, feature in features.items()
            if feature.table.name in stack.first_rows and inputs.get(name) is not None
        }
        pairs = [(features[name], flat) for name, flat in flats.items()]
        entries.append(_pack(stack, pairs) if pairs else None)
        members.append(tuple((name, flat.shape) for name, flat in flats.items()))
        for name, flat in flats.items():
            counts.append((flat.invalid, flat.truncated))
            if flat.sequence_lengths is not None:
                lengths[name] = flat.sequence_lengths
    if not counts:
        raise ValueError(f"prepare got no ids. Give some of the features {list(features)}.")
    return Ids(entries, lengths, np.array(counts, np.int32), tuple(members), layout)


def padded_size(count: int) -> int:
    """Powers of two from 1,024, and also their midpoints once padding starts to cost."""
    size = max(1024, 1 << (count - 1).bit_length())
    return size * 3 // 4 if size > 2**16 and count <= size * 3 // 4 else size


def flatten(name: str, feature: Feature, raw: Any) -> Flat:
    what = f"Feature {name!r}"
    if is_traced(raw.values if isinstance(raw, Bags) else raw):
        raise TypeError(f"{what}: prepare runs on the host. Call it before the jitted step.")
    bags = checked_bags(what, raw) if isinstance(raw, Bags) else None
    ids = integers(f"{what}: ids", raw) if bags is None else bags.values
    values, table = ids.ravel(), feature.table
    blank = invalid_ids(what, values, f"table {table.name!r}", table.rows, feature.on_invalid)
    flat = Flat(ids.shape, values)
    if blank is not None:
        flat = Flat(ids.shape, np.where(blank, 0, values), blank, invalid=int(blank.sum()))
    if bags is None:
        return _dense(what, feature, flat)

    shape, length = bags.lengths.shape, feature.max_sequence_length
    if feature.output_shape is not None:
        shape, size = feature.output_shape, math.prod(feature.output_shape)
        if not bags.lengths.size or size % bags.lengths.size:
            raise ValueError(
                f"{what}: output_shape {shape} holds {size} vectors, which is no multiple of the "
                f"{bags.lengths.size} bags."
            )
        length = size // bags.lengths.size if size > bags.lengths.size else 0
    elif length:
        shape = (*shape, length)
    if length:
        return _sequence(what, bags, length, flat._replace(shape=shape))
    if feature.max_ids_per_batch is not None and len(values) > feature.max_ids_per_batch:
        raise ValueError(
            f"{what}: the batch has {len(values)} ids, over max_ids_per_batch="
            f"{feature.max_ids_per_batch}. Raise that limit or use a smaller batch."
        )
    return flat._replace(shape=shape, lengths=bags.lengths.ravel(), weights=bags.weights)


def _dense(what: str, feature: Feature, flat: Flat) -> Flat:
    if feature.max_sequence_length:
        raise ValueError(
            f"{what} has a max_sequence_length, so it takes Bags(values, lengths), not an array."
        )
    if feature.output_shape is None:
        return flat
    if math.prod(feature.output_shape) != len(flat.values):
        raise ValueError(
            f"{what}: ids of shape {flat.shape} do not fill output_shape {feature.output_shape}."
        )
    return flat._replace(shape=feature.output_shape)


def _sequence(what: str, bags: Bags, length: int, flat: Flat) -> Flat:
    """One single-id bag for each position, blank after the end of its sequence."""
    if bags.weights is not None:
        raise ValueError(f"{what} is a sequence, and a sequence takes no weights.")
    lengths = bags.lengths.ravel()
    _check_size(what, len(lengths) * length)
    used = np.arange(length) < lengths[:, None]
    source = ((np.cumsum(lengths) - lengths)[:, None] + np.arange(length))[used]
    values, blank = np.zeros(used.shape, np.int32), ~used
    values[used] = flat.values[source]
    if flat.blank is not None:
        blank[used] = flat.blank[source]
    return flat._replace(
        values=values.ravel(),
        blank=blank.ravel(),
        sequence_lengths=np.minimum(bags.lengths, length).astype(np.int32),
        truncated=len(flat.values) - len(source),
    )


def _pack(stack: Stack, pairs: Sequence[tuple[Feature, Flat]]) -> Entries:
    """Join the features of one stack. Only the total is padded, which keeps shapes few."""
    pooled = [(feature, flat) for feature, flat in pairs if flat.lengths is not None]
    free = [len(flat.values) for feature, flat in pooled if feature.max_ids_per_batch is None]
    size = sum(len(flat.values) for _, flat in pairs if flat.lengths is None)
    size += sum(feature.max_ids_per_batch or 0 for feature, _ in pooled)
    size += padded_size(sum(free)) if free else 0
    _check_size(f"The features of table {stack.tables[0].name!r} and its like", size)
    bags = sum(math.prod(flat.shape) for _, flat in pairs)

    rows = np.empty(size, np.int32)
    lengths = np.ones(bags + 1, np.int32) if pooled else None
    weights = np.ones(size, np.float32) if any(f.weights is not None for _, f in pooled) else None
    scales = np.ones(bags, np.float32) if any(f.combiner != "sum" for f, _ in pooled) else None
    entry = bag = 0
    for feature, flat in pairs:
        own = slice(entry, entry + len(flat.values))
        own_bags = slice(bag, bag + math.prod(flat.shape))
        entry, bag = own.stop, own_bags.stop
        rows[own] = flat.values
        rows[own] += stack.first_rows[feature.table.name]
        if flat.blank is not None:
            rows[own][flat.blank] = -1
        if lengths is None or flat.lengths is None:
            continue
        lengths[1:][own_bags] = flat.lengths
        if weights is not None and flat.weights is not None:
            weights[own] = flat.weights
        if scales is not None and feature.combiner != "sum":
            scales[own_bags] = _scales(feature.combiner, flat.lengths, flat.weights)
    rows[entry:] = -1
    if lengths is None:
        return Entries(rows)
    lengths[0] = 0
    return Entries(rows, np.cumsum(lengths, dtype=np.int32), weights, scales)


def _scales(combiner: str, lengths: NDArray[np.int64], weights: NDArray[Any] | None) -> Any:
    divisors = lengths.astype(np.float64)
    if weights is not None:
        terms = weights if combiner == "mean" else np.square(weights, dtype=np.float64)
        owners = np.repeat(np.arange(len(lengths)), lengths)
        divisors = np.bincount(owners, terms, len(lengths)).astype(np.float64, copy=False)
    if combiner == "sqrtn":
        divisors = np.sqrt(divisors)
    return np.divide(1, divisors, out=np.zeros_like(divisors), where=divisors != 0)


def _check_size(what: str, size: int) -> None:
    if size > MAX_IDS:
        raise ValueError(f"{what}: {size:,} ids in one batch, over the limit of {MAX_IDS:,}.")
