"""Mistakes are refused before anything is compiled, by name."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import oarlock as ol

TABLE = ol.Table("item", 5, 2, ol.optim.Adagrad())


def embedding_for(table=TABLE, **feature):
    return ol.Embedding({"clicked": ol.Feature(table, **feature)})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ol.Table("t", 0, 2), "'t': rows"),
        (lambda: ol.Table("t", 2**31, 2), "'t': rows"),
        (lambda: ol.Table("t", 1e6, 2), "'t': rows must be an integer"),
        (lambda: ol.Table("t", 5, 0), "'t': dim"),
        (lambda: ol.Table("t", 5, 2, optax.adam(0.1)), "oarlock.optim"),
        (lambda: ol.Table("t", 5, 2, dtype=jnp.int8), "dtype must be one of"),
        (lambda: ol.Table("t", 5, 2, sharding="row"), "sharding must be one of"),
        (lambda: ol.Table("t", 5, 2, initializer=np.ones((5, 2))), "weights="),
        (lambda: ol.Quantization(1, 0, 1), "num_buckets"),
        (lambda: ol.Quantization(4, 1, 1), "lower < upper"),
        (lambda: ol.Feature(TABLE, "max"), "combiner must be one of 'sum'"),
        (lambda: ol.Feature(TABLE, on_invalid="clip"), "on_invalid"),
        (lambda: ol.Feature("item"), "oarlock.Table"),
        (lambda: ol.Embedding({}), "at least one"),
        (lambda: ol.Embedding({"x": TABLE}), "'x' must be an oarlock.Feature"),
        (
            lambda: ol.Embedding([ol.Feature(TABLE), ol.Feature(ol.Table("item", 6, 2))]),
            "two different tables that are both named 'item'",
        ),
    ],
)
def test_descriptions(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.parametrize(
    ("feature", "raw", "message"),
    [
        ({}, [1.0, 2.0], "must be integers"),
        ({}, [True], "must be integers"),
        ({}, [[1, 2], [3]], "pass them as Bags"),
        ({}, ol.Bags([1, 2], [1, 2]), "add up to 3, but there are 2"),
        ({}, ol.Bags([1, 2], [3, -1]), "negative"),
        ({}, ol.Bags([1], np.uint64([2**63, 2**63 + 1])), "add up to"),
        ({}, ol.Bags([1, 2], [2], [1.0]), "weights have shape"),
        ({}, ol.Bags([1, 2], [2], [1.0, np.nan]), "position 1 is nan"),
        ({"max_ids_per_batch": 2}, ol.Bags([1, 2, 3], [3]), "3 ids, over max_ids_per_batch=2"),
        ({"max_sequence_length": 1}, ol.Bags([1, 9], [2]), "id 9"),
        ({"max_sequence_length": 2**26}, ol.Bags([], [0] * 4), "over the limit"),
        ({"output_shape": (2, 2)}, [1, 2, 3], "output_shape"),
    ],
)
def test_ids(feature, raw, message):
    with pytest.raises((ValueError, TypeError), match=f"Feature 'clicked'.*{message}"):
        embedding_for(**feature).prepare({"clicked": raw})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e, s, i: e.prepare({"clicks": [1]}), "Did you mean 'clicked'"),
        (lambda e, s, i: e.prepare([1]), "must be a dict"),
        (lambda e, s, i: e.prepare({}), "no ids"),
        (lambda e, s, i: jax.jit(e.prepare)({"clicked": np.float32([1])}), "must be integers"),
        (lambda e, s, i: e.lookup(s, {"clicked": [1]}), "Embedding.prepare"),
        (lambda e, s, i: e.lookup(i, s), "Embedding.init"),
        (lambda e, s, i: e.lookup(s, jax.tree.map(lambda x: x[None], i)), "lax.scan"),
        (lambda e, s, i: e.update(s, i, {"clicked": np.ones((2, 1))}), r"'clicked'.*\(1, 2\)"),
        (lambda e, s, i: e.update(s, i, {"clicked": np.ones((1, 2), int)}), "floating"),
        (lambda e, s, i: e.update(s, i, {}), "'clicked' is in the ids but has no gradient"),
        (lambda e, s, i: e.update(s, [i, i], [{}]), "as many gradients"),
        (lambda e, s, i: e.weights(s, "items"), "Did you mean 'item'"),
        (lambda e, s, i: e.weights(s, "item", [5]), "no id 5"),
        (lambda e, s, i: e.init(jax.random.key(0), step=-1), "step"),
        (lambda e, s, i: e.init(jax.random.key(0), weights={"item": np.ones((6, 2))}), "6, 2"),
        (lambda e, s, i: e.init(jax.random.key(0), weights={"item": np.ones((5, 3))}), "5, 3"),
        (lambda e, s, i: e.init(jax.random.key(0), slots={"item": {"m": 0}}), "no slot 'm'"),
        (
            lambda e, s, i: e.init(jax.random.key(0), slots={"item": {"accumulator": [[1, 0]]}}),
            "above 0",
        ),
        (lambda e, s, i: embedding_for(ol.Table("item", 6, 2)).lookup(s, i), "other tables"),
        (lambda e, s, i: ol.Embedding({"b": ol.Feature(TABLE)}).lookup(s, i), "other features"),
        (
            lambda e, s, i: jax.grad(lambda s: e.lookup(s, i)["clicked"].sum(), allow_int=True)(s),
            "with respect to the vectors",
        ),
    ],
)
def test_calls(call, message):
    embedding = embedding_for()
    state, ids = embedding.init(jax.random.key(0)), embedding.prepare({"clicked": [1]})
    with pytest.raises((ValueError, TypeError), match=message):
        call(embedding, state, ids)


def test_a_forgotten_optimizer_is_not_taken_for_a_frozen_table():
    embedding = embedding_for(ol.Table("item", 5, 2))
    state, ids = embedding.init(jax.random.key(0)), embedding.prepare({"clicked": [1]})
    with pytest.raises(ValueError, match="'item' has no optimizer"):
        embedding.update(state, ids, embedding.lookup(state, ids))


def test_a_misshapen_initializer_is_named():
    table = ol.Table("item", 5, 2, initializer=lambda key, shape, dtype: jnp.ones(2))
    with pytest.raises(ValueError, match=r"'item'.*shape \(2,\)"):
        embedding_for(table).init(jax.random.key(0))


def test_init_names_values_that_it_cannot_take():
    table = ol.Table("t", 2, 1, ol.optim.Adagrad(), dtype="float16")
    embedding, key, ones = ol.Embedding(ol.Feature(table)), jax.random.key(0), np.ones((2, 1))
    with pytest.raises(TypeError, match="weights must be a dict"):
        embedding.init(key, weights=ones)
    with pytest.raises(TypeError, match=r"slots\['t'\] must be a dict"):
        embedding.init(key, slots={"t": ones})
    with pytest.raises(ValueError, match="too large for float16"):
        embedding.init(key, weights={"t": 1e6 * ones})
