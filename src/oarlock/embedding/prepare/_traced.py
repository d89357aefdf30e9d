"""Checks and packs ids that are traced, in XLA operations that run where the ids are.

The results are those of the host's code, but for the amount of padding. The device only finds out
whether a batch is bad. If it is, a callback hands it to the host's checks, which raise their error.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from oarlock._base.bags import Bags
from oarlock._base.id_checks import integers
from oarlock._base.types import PyTree
from oarlock._compat import is_traced
from oarlock.embedding._mesh import TableMesh
from oarlock.embedding._specs import Feature
from oarlock.embedding._stack import Stack
from oarlock.embedding.kernels import Entries
from oarlock.embedding.prepare._batch import Packer, group_by_stack
from oarlock.embedding.prepare._features import (
    GivenIds,
    check_feature_ids,
    check_id_limit,
    check_size,
    shape_of_array,
    shape_of_bags,
    share_shape,
)
from oarlock.embedding.prepare._ids import FeatureShape, Ids


class _Form(NamedTuple):
    """What is known of a feature's ids while they are traced."""

    name: str
    feature: Feature
    #: The shape of the vectors, without `dim`.
    shape: tuple[int, ...]
    #: The positions of each sequence, or 0 if the feature has none.
    sequence_length: int


class _CheckedIds(NamedTuple):
    """One feature's ids as a list of bags that each give one vector, like `FeatureIds`."""

    #: int32 ids of the table. An invalid id and any padding are -1.
    values: Array
    invalid_count: Array
    #: Whether the host would refuse these ids.
    is_refused: Array
    #: The int32 number of ids in each bag. None means one each.
    lengths: Array | None = None
    weights: Array | None = None
    sequence_lengths: Array | None = None
    truncated_count: Array | int = 0


def has_tracer(given: GivenIds) -> bool:
    """Whether a feature's ids, or any array of its bags, are traced."""
    if isinstance(given, Bags):
        return is_traced(given.values) or is_traced(given.lengths) or is_traced(given.weights)
    return is_traced(given)


def prepare_traced(
    packers: Sequence[Packer],
    mesh: TableMesh | None,
    features: Mapping[str, Feature],
    given: Mapping[str, GivenIds],
    layout: str,
) -> Ids:
    """Like `prepare_batch`, for a whole batch of which some arrays are traced.

    Raises:
        TypeError: If the ids are not integers.
        ValueError: If their shapes are wrong. Wrong values raise when the program runs.
    """
    arrays = {name: _as_arrays(f"Feature {name!r}", ids) for name, ids in given.items()}
    forms = [_form_of(name, features[name], ids) for name, ids in arrays.items()]
    by_stack = group_by_stack(packers, forms)
    is_split = mesh is not None and mesh.num_devices > 1

    def prepare(arrays: dict[str, Array | Bags]) -> tuple[PyTree, dict[str, Array], Array]:
        checked = {form.name: _check(form, arrays[form.name]) for form in forms}
        shares = checked
        if mesh is not None and is_split:
            shares = {form.name: _own_share(form, checked[form.name], mesh) for form in forms}
        packed = [
            packer.route_traced(_pack(packer.stack, group, shares)) if group else None
            for packer, group in zip(packers, by_stack, strict=True)
        ]
        lengths = {
            name: ids.sequence_lengths
            for name, ids in checked.items()
            if ids.sequence_lengths is not None
        }
        in_order = [checked[form.name] for group in by_stack for form in group]
        counts = jnp.array([(x.invalid_count, x.truncated_count) for x in in_order], jnp.int32)
        return _unless_refused((packed, lengths, counts), features, arrays, checked)

    if mesh is None:
        results = prepare(arrays)
    else:
        # Every device checks the whole batch. So all of them raise an error or none does, and none
        # is left waiting in an exchange.
        out_specs = (mesh.batch_sharding.spec, P(), P())
        results = mesh.on_each_device(prepare, (P(),), out_specs, arrays)
    shapes = tuple(
        tuple(FeatureShape(form.name, form.feature.table.name, form.shape) for form in group)
        for group in by_stack
    )
    return Ids(*results, None, shapes, layout)


def _as_arrays(what: str, given: GivenIds) -> Array | Bags:
    """Checks the types of a feature's ids, and that the shapes of its bags agree."""
    if not isinstance(given, Bags):
        return _as_integers(f"{what}: ids", given)
    values = _as_integers(f"{what}: values", given.values)
    lengths = _as_integers(f"{what}: lengths", given.lengths)
    if values.ndim != 1 or lengths.ndim == 0:
        raise ValueError(
            f"{what}: Bags need flat values and one length per bag, "
            f"got shapes {values.shape} and {lengths.shape}."
        )
    check_size(what, len(values))
    if given.weights is None:
        return Bags(values, lengths)
    weights = lax.stop_gradient(jnp.asarray(given.weights, jnp.float32))
    if weights.shape != values.shape:
        raise ValueError(
            f"{what}: weights have shape {weights.shape}, but values have {values.shape}."
        )
    return Bags(values, lengths, weights)


def _as_integers(what: str, given: npt.ArrayLike) -> Array:
    if is_traced(given):
        array = jnp.asarray(given)
        if not jnp.issubdtype(array.dtype, jnp.integer):
            raise TypeError(f"{what} must be integers, got {array.dtype}.")
        return array
    # JAX would cut the high bits off, which can make a valid id of an invalid one.
    limits = np.iinfo(np.int32)
    clipped = np.clip(integers(what, given), limits.min, limits.max)
    return jnp.asarray(np.asarray(clipped, np.int32))


def _form_of(name: str, feature: Feature, ids: Array | Bags) -> _Form:
    what = f"Feature {name!r}"
    if not isinstance(ids, Bags):
        return _Form(name, feature, shape_of_array(what, feature, ids.shape), 0)
    has_weights = ids.weights is not None
    shape, length = shape_of_bags(what, feature, ids.lengths.shape, has_weights=has_weights)
    if not length:
        check_id_limit(what, feature, len(ids.values))
    return _Form(name, feature, shape, length)


def _narrow(values: Array, limit: int) -> Array:
    """Returns integers as int32, with -1 for those outside `range(limit)`."""
    # They are compared in their own type, so that no bits are lost.
    is_inside = (values >= 0) & (values <= min(limit - 1, jnp.iinfo(values.dtype).max))
    return jnp.where(is_inside, values.astype(jnp.int32), -1)


def _check(form: _Form, given: Array | Bags) -> _CheckedIds:
    if not isinstance(given, Bags):
        return _check_ids(form.feature, given.ravel(), True)
    size = len(given.values)
    lengths = _narrow(given.lengths.ravel(), size + 1)
    # No length is above `size`, so the running sum passes that before it can wrap around.
    is_malformed = jnp.any((lengths < 0) | (jnp.cumsum(lengths) > size))
    lengths = jnp.where(is_malformed, 0, lengths)
    is_in_bag = jnp.arange(size, dtype=jnp.int32) < lengths.sum(dtype=jnp.int32)
    ids = _check_ids(form.feature, given.values, is_in_bag)
    weights = given.weights
    if weights is not None:
        weights = jnp.where(is_in_bag, weights, 1)
        is_malformed |= ~jnp.isfinite(weights).all()
    ids = ids._replace(is_refused=ids.is_refused | is_malformed)
    if form.sequence_length:
        return _as_sequences(ids, lengths.reshape(given.lengths.shape), form)
    return ids._replace(lengths=lengths, weights=weights)


def _check_ids(feature: Feature, values: Array, is_in_bag: Array | bool) -> _CheckedIds:
    ids = _narrow(values, feature.table.rows)
    invalid_count = jnp.sum((ids < 0) & is_in_bag, dtype=jnp.int32)
    is_refused = (invalid_count > 0) & (feature.on_invalid == "error")
    return _CheckedIds(jnp.where(is_in_bag, ids, -1), invalid_count, is_refused)


def _as_sequences(ids: _CheckedIds, lengths: Array, form: _Form) -> _CheckedIds:
    """Cuts or pads each bag to its positions, and makes a bag of one id of each."""
    positions = form.sequence_length
    flat = lengths.ravel()
    places = jnp.arange(positions, dtype=jnp.int32)[None]
    from_end = jnp.minimum(flat, positions) if form.feature.keep == "last" else flat
    sources = (jnp.cumsum(flat) - from_end)[:, None] + places
    # The added -1 is what an empty position reads.
    padded = jnp.pad(ids.values, (0, 1), constant_values=-1)
    values = padded[jnp.where(places < flat[:, None], sources, len(ids.values))]
    kept = jnp.minimum(lengths, positions)
    return ids._replace(
        values=values.ravel(),
        sequence_lengths=kept,
        truncated_count=jnp.sum(lengths - kept, dtype=jnp.int32),
    )


def _own_share(form: _Form, ids: _CheckedIds, mesh: TableMesh) -> _CheckedIds:
    """Returns this device's bags. One device may get all pooled ids, so each has room for all."""
    bags = math.prod(share_shape(form.name, form.shape, mesh.num_devices))
    first_bag = lax.axis_index(mesh.all_axes) * bags
    if ids.lengths is None:
        return ids._replace(values=lax.dynamic_slice_in_dim(ids.values, first_bag, bags))
    lengths = lax.dynamic_slice_in_dim(ids.lengths, first_bag, bags)
    is_earlier = jnp.arange(len(ids.lengths), dtype=jnp.int32) < first_bag
    first_entry = jnp.sum(ids.lengths, where=is_earlier, dtype=jnp.int32)
    is_own = jnp.arange(len(ids.values), dtype=jnp.int32) < lengths.sum(dtype=jnp.int32)

    def own(array: Array, padding: int) -> Array:
        return jnp.where(is_own, jnp.roll(array, -first_entry), padding)

    weights = None if ids.weights is None else own(ids.weights, 1)
    return ids._replace(values=own(ids.values, -1), lengths=lengths, weights=weights)


def _pack(stack: Stack, forms: Sequence[_Form], checked: Mapping[str, _CheckedIds]) -> Entries:
    """Like `pack_entries`. The padding of all features' bags ends up after the last bag."""
    features = [(form.feature, checked[form.name]) for form in forms]
    size = sum(len(ids.values) for _, ids in features)
    check_size(f"Feature {forms[0].name!r} and those stacked with it", size)
    all_rows = [
        jnp.where(ids.values < 0, -1, ids.values + stack.first_rows[feature.table.name])
        for feature, ids in features
    ]
    pooled = [(feature, ids) for feature, ids in features if ids.lengths is not None]
    if not pooled:
        return Entries(jnp.concatenate(all_rows))

    all_lengths = [
        jnp.ones(len(ids.values), jnp.int32) if ids.lengths is None else ids.lengths
        for _, ids in features
    ]
    offsets = jnp.cumsum(jnp.concatenate([jnp.zeros(1, jnp.int32), *all_lengths]))
    first_bags = np.cumsum([0, *map(len, all_lengths[:-1])])

    def joined(parts: Sequence[Array], padding: np.number) -> Array:
        # Each part is written over the padding of the one before. The kernels need one entry.
        result = jnp.full(max(size, 1), padding)
        for part, first_bag in zip(parts, first_bags, strict=True):
            result = lax.dynamic_update_slice_in_dim(result, part, offsets[first_bag], 0)
        return result

    weights = scales = None
    if any(ids.weights is not None for _, ids in pooled):
        all_weights = [
            jnp.ones(len(ids.values), jnp.float32) if ids.weights is None else ids.weights
            for _, ids in features
        ]
        weights = joined(all_weights, np.float32(1))
    if any(feature.combiner != "sum" for feature, _ in pooled):
        scales = jnp.concatenate([_scales(feature.combiner, ids) for feature, ids in features])
    return Entries(joined(all_rows, np.int32(-1)), offsets, weights, scales)


def _scales(combiner: str, ids: _CheckedIds) -> Array:
    """Like `bag_scales`, in float32."""
    if ids.lengths is None:
        return jnp.ones(len(ids.values), jnp.float32)
    bags = len(ids.lengths)
    if combiner == "sum":
        return jnp.ones(bags, jnp.float32)
    if ids.weights is None:
        divisors = ids.lengths.astype(jnp.float32)
    else:
        # Padding gets a bag past the end, which the sum drops.
        ends = jnp.zeros(len(ids.values), jnp.int32).at[jnp.cumsum(ids.lengths)].add(1, mode="drop")
        terms = ids.weights if combiner == "mean" else jnp.square(ids.weights)
        divisors = jax.ops.segment_sum(terms, jnp.cumsum(ends), bags, indices_are_sorted=True)
    if combiner == "sqrtn":
        divisors = jnp.sqrt(divisors)
    return jnp.where(divisors == 0, 0, 1 / jnp.where(divisors == 0, 1, divisors))


def _unless_refused(
    results: PyTree,
    features: Mapping[str, Feature],
    arrays: Mapping[str, Array | Bags],
    checked: Mapping[str, _CheckedIds],
) -> PyTree:
    """Returns `results`, which the program cannot use before it has raised any error."""
    refusable = {
        name: ids
        for name, ids in arrays.items()
        if isinstance(ids, Bags) or features[name].on_invalid == "error"
    }
    if not refusable:
        return results
    zero = np.int32(0)

    def ask_host() -> Array:
        check = functools.partial(_check_on_host, features)
        return jax.pure_callback(check, zero, refusable, vmap_method="sequential")

    is_refused = jnp.stack([checked[name].is_refused for name in refusable]).any()
    passed = lax.cond(is_refused, ask_host, lambda: zero)
    return jax.tree.map(lambda array: array + passed.astype(array.dtype), results)


def _check_on_host(features: Mapping[str, Feature], arrays: Mapping[str, Array | Bags]) -> np.int32:
    """Raises the error that `prepare` has for these ids. Under `vmap` it also sees good ones."""
    for name, ids in jax.tree.map(np.asarray, arrays).items():
        if isinstance(ids, Bags):
            total = max(0, int(ids.lengths.sum(dtype=np.float64)))
            weights = None if ids.weights is None else ids.weights[:total]
            ids = Bags(ids.values[:total], ids.lengths, weights)
        check_feature_ids(name, features[name], ids)
    return np.int32(0)
