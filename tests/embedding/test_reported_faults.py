"""Faults that users have reported against other tools."""

import numpy as np
import pytest

import oarlock as ol
from tests.oracle import bags

pytestmark = pytest.mark.skip_backends("cpu_multi")

FIVE_ROWS = np.float32([[1], [2], [3], [4], [5]])


def test_an_id_past_the_end_is_an_error(single):
    embedding, _ = single(FIVE_ROWS)
    with pytest.raises(ValueError, match=r"Feature 'x': id 5 .* table 't', which has 5 rows"):
        embedding.prepare({"x": np.array([1, 5, -2])})


def test_lenient_ids_give_zeros_are_counted_and_update_nothing(single):
    embedding, state = single(FIVE_ROWS, ol.optim.SGD(1.0), on_invalid="zero")
    ids = embedding.prepare({"x": np.array([1, 5, -2])})
    assert embedding.lookup(state, ids)["x"].tolist() == [[2], [0], [0]]
    assert ids.invalid_counts == {"x": 2}
    state = embedding.update(state, ids, {"x": np.ones((3, 1))})
    assert embedding.weights(state, "t").tolist() == [[1], [1], [3], [4], [5]]


@pytest.mark.parametrize(
    "ids",
    [
        np.int64([7, 2**32 + 7]),
        np.int64([7, 7 - 2**32]),
        np.uint64([7, 2**63 + 7]),
        np.uint32([7, 2**31 + 7]),
        np.int32([7, -1]),
        np.int16([7, -(2**15)]),
        np.int8([7, -1]),
        np.array([7, 7 << 24], ">i4"),
        [7, 2**64 + 7],
        [7, 2**63 + 7],
    ],
    ids=str,
)
def test_ids_keep_all_their_bits(ids):
    table = ol.Table("t", rows=40_000, dim=1)
    for given in (ids, ol.Bags(ids, [2])):
        with pytest.raises(ValueError, match=f"id {ids[1]} at position 1"):
            ol.Embedding({"x": ol.Feature(table)}).prepare({"x": given})
    lenient = ol.Embedding({"x": ol.Feature(table, on_invalid="zero")})
    assert lenient.prepare({"x": ids}).invalid_counts == {"x": 1}


def test_a_repeated_id_takes_one_step(backend, single):
    optimizer = ol.optim.Adagrad(1.0, initial_accumulator_value=9)
    embedding, state = single(np.zeros((3, 1)), optimizer)
    state = embedding.update(state, embedding.prepare({"x": [2, 2]}), {"x": np.float32([[3], [1]])})
    backend.assert_close(embedding.weights(state, "t"), [[0], [0], [-0.8]])
    assert embedding.slots(state, "t")["accumulator"].tolist() == [[9], [9], [25]]


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_empty_bags_give_zeros(backend, single, combiner):
    embedding, state = single(FIVE_ROWS, ol.optim.SGD(1.0), combiner=combiner)
    share = {"sum": 1, "mean": 0.5, "sqrtn": 0.5**0.5}[combiner]
    grads = {"x": np.ones((4, 1))}
    ids = embedding.prepare({"x": bags([[1], [], [2, 3], []])})
    backend.assert_close(embedding.lookup(state, ids)["x"], [[2], [0], [7 * share], [0]])
    state = embedding.update(state, ids, grads)
    ids = embedding.prepare({"x": bags([[], [], [], []])})
    assert embedding.lookup(state, ids)["x"].tolist() == [[0]] * 4
    state = embedding.update(state, ids, grads)
    backend.assert_close(embedding.weights(state, "t"), [[1], [1], [3 - share], [4 - share], [5]])


def test_one_hot_id_gets_the_right_sum(single):
    embedding, state = single(np.zeros((512, 64)), ol.optim.SGD(1.0))
    ids = embedding.prepare({"x": np.zeros(50_000, int)})
    state = embedding.update(state, ids, {"x": np.ones((50_000, 64))})
    expected = np.zeros((512, 64))
    expected[0] = -50_000
    np.testing.assert_array_equal(embedding.weights(state, "t"), expected)
