"""The C++ that prepares ids on the host, with the NumPy code as its oracle."""

import contextlib
import dataclasses
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import numpy as np
import pytest

import oarlock as ol
from oarlock.embedding.kernels.cpu import library
from oarlock.embedding.prepare import _preparer
from tests.embedding.helpers import SHARDINGS, wide

DTYPES = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", ">i4", ">u8"]
ROWS = [1, 7, 100, 70_000, 1_000_000_000]
FAULTS = ["id", "negative length", "total", "huge lengths", "weight", "few weights", "floats"]


def with_library(**changes):
    changed = dataclasses.replace(library.load(), **changes)
    return mock.patch.object(library, "load", lambda: changed)


def outcome(embedding, batch):
    """The structure and the bytes of the prepared batch, or the type and the text of the error."""
    try:
        leaves, structure = jax.tree.flatten(embedding.prepare(batch))
    except (TypeError, ValueError) as error:
        return type(error), str(error)
    return structure, [(x.shape, x.dtype, x.sharding, np.asarray(x).tobytes()) for x in leaves]


def numpy_outcome(embedding, batch):
    with with_library(pack=None, route=None):
        return outcome(embedding, batch)


def pick(rng, options):
    return options[rng.integers(len(options))]


def disguised(rng, array):
    """The same values with other strides, at an odd address, read-only, or as a list."""
    match rng.integers(8):
        case 0:
            return np.stack([array, array], axis=-1)[..., 1]
        case 1 if array.ndim:
            return array[::-1].copy()[::-1]
        case 2:
            return array.copy(order="F")
        case 3:
            unaligned = np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1)
            return unaligned.reshape(array.shape)
        case 4 if array.size and (array == array.flat[0]).all():
            return np.broadcast_to(np.array(array.flat[0], array.dtype), array.shape)
        case 5 if array.size:
            return array.tolist()
    return array


def random_feature(rng, tables):
    return ol.Feature(
        pick(rng, tables),
        pick(rng, ["sum", "mean", "sqrtn"]),
        on_invalid=pick(rng, ["error", "zero"]),
        **pick(
            rng,
            [
                *[{}] * 4,
                {"max_sequence_length": int(rng.integers(1, 6))},
                {"max_ids_per_batch": pick(rng, [20, 500, 500])},
                {"output_shape": pick(rng, [(12,), (6, 2), (12, 3)])},
            ],
        ),
    )


def random_values(rng, shape, rows, invalid_share):
    """Ids of a random type. Invalid ones lie just outside the table, or are valid if cut short."""
    dtype = np.dtype(pick(rng, DTYPES))
    limits = np.iinfo(dtype)
    values = np.array(rng.integers(0, min(rows, limits.max), shape), dtype)
    outside = [-1, rows, limits.min, limits.max, 2**31, 2**32, -(2**32), 2**63]
    outside = [x for x in outside if limits.min <= x <= limits.max and not 0 <= x < rows]
    for position in np.flatnonzero(rng.random(values.size) < invalid_share):
        values.flat[position] = pick(rng, outside) if outside else 0
    return values


def random_ids(rng, feature, shapes, fault=None):
    shape = (12,) if feature.output_shape else pick(rng, shapes)
    invalid_share = 0.2 if feature.on_invalid == "zero" or fault == "id" else 0
    needs_bags = feature.max_sequence_length or feature.output_shape == (12, 3)
    if not needs_bags and fault in (None, "id") and rng.random() < 0.4:
        return disguised(rng, random_values(rng, shape, feature.table.rows, invalid_share))
    lengths = np.array(rng.integers(0, pick(rng, [1, 3, 9, 40]), shape), pick(rng, DTYPES))
    values = random_values(rng, int(lengths.sum()), feature.table.rows, invalid_share)
    weights = None
    if fault in ("weight", "few weights") or (not needs_bags and rng.random() < 0.5):
        # Whole numbers often cancel, and tiny ones have squares that only a double holds.
        scale = pick(rng, [1, 0.3, 1e-25])
        weights = (rng.integers(-2, 3, len(values)) * scale).astype(pick(rng, ["f4", "f8"]))
    match fault:
        case "negative length" if lengths.size > 1:
            lengths = lengths.astype(np.int64)
            lengths.flat[:2] += np.array([-10, 10])
        case "huge lengths" if lengths.size > 1:
            lengths = lengths.astype(np.uint64)
            lengths.flat[:2] += np.uint64(pick(rng, [2**31, 2**32, 2**63]))
        case "total":
            values = pick(rng, [values[1:], np.append(values, values[:1])])
            weights = None
        case "weight" if len(values):
            weights = weights.astype(np.float64)
            weights[rng.integers(len(values))] = pick(rng, [np.nan, -np.inf, 1e300])
        case "few weights":
            weights = weights[1:]
        case "floats":
            values = values.astype(np.float32)
    return ol.Bags(*(None if x is None else disguised(rng, x) for x in (values, lengths, weights)))


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("seeds", [range(200), wide(range(200, 5000))])
def test_random_batches_get_the_bits_or_the_error_of_numpy(backend, seeds):
    refused = 0
    for seed in seeds:
        rng = np.random.default_rng(seed)
        tables = [ol.Table(f"t{i}", pick(rng, ROWS), pick(rng, [1, 2])) for i in range(3)]
        features = [random_feature(rng, tables) for _ in range(rng.integers(1, 7))]
        embedding = ol.Embedding(features)
        # Later batches meet what the first have left in the caches.
        for _ in range(3):
            shapes = [(12,), (12,), (4, 3), (67,), (0,), (2, 0), *[()] * (rng.random() < 0.2)]
            batch = [
                random_ids(rng, feature, shapes, pick(rng, FAULTS) if rng.random() < 0.1 else None)
                if rng.random() < 0.9
                else None
                for feature in features
            ]
            expected = numpy_outcome(embedding, batch)
            is_refused = isinstance(expected[1], str)
            refused += is_refused
            # A good batch must not get its result by falling back on NumPy.
            no_numpy = mock.patch.object(_preparer, "check_feature_ids", None)
            needs_numpy = is_refused or has_python_objects(batch)
            with (
                with_library(lanes=pick(rng, [4, 8, 16])),
                contextlib.nullcontext() if needs_numpy else no_numpy,
            ):
                assert outcome(embedding, batch) == expected, seed
    assert 0.1 < refused / (3 * len(seeds)) < 0.5


def has_python_objects(batch):
    """Whether some list has integers that fit no one 64-bit type of NumPy's choosing."""
    arrays = [ids.values if isinstance(ids, ol.Bags) else ids for ids in batch if ids is not None]
    return any(np.asarray(array).dtype.kind not in "iu" for array in arrays)


@pytest.mark.backends("cpu_multi")
@pytest.mark.parametrize("shape", [(3,), (2, 2)])
def test_random_batches_are_routed_as_numpy_routes_them(mesh_of, shape):
    assert library.load().route is not None
    for seed in range(15):
        rng = np.random.default_rng(seed)
        tables = [
            ol.Table(f"t{i}", pick(rng, ROWS[:-1]), 4, sharding=pick(rng, SHARDINGS))
            for i in range(6)
        ]
        features = [dataclasses.replace(random_feature(rng, tables), max_ids_per_batch=None)] * 2
        features += [ol.Feature(table, on_invalid="zero") for table in tables]
        embedding = ol.Embedding(features, mesh_of(*shape), axis="model")
        batch = [random_ids(rng, feature, [(12,), (600,), (0,)]) for feature in features]
        expected = numpy_outcome(embedding, batch)
        assert not isinstance(expected[1], str)
        assert outcome(embedding, batch) == expected, seed


def test_many_features_and_stacks_are_one_array_that_owes_nothing_to_the_input():
    features = [ol.Feature(ol.Table(f"t{i}", 50, 1 + i % 5)) for i in range(300)]
    embedding = ol.Embedding(features)
    values, lengths, weights = np.arange(64, dtype=np.int32) % 50, np.full(16, 4), np.ones(64, "f4")
    ids = embedding.prepare([values, ol.Bags(values, lengths, weights)] * 150)
    (buffer,) = jax.tree.leaves(ids)
    before = np.array(buffer)
    values[:], lengths[:], weights[:] = -7, -7, -7
    np.testing.assert_array_equal(buffer, before)


def test_threads_may_prepare_at_once():
    embedding = ol.Embedding(ol.Feature(ol.Table("t", 1000, 1)))
    batches = [ol.Bags(np.arange(n * 100) % 1000, np.full(100, n)) for n in range(200, 240)]
    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(lambda batch: outcome(embedding, batch), batches))
    assert outcomes == [numpy_outcome(embedding, batch) for batch in batches]
