"""A step that updates state without donating it pays for a copy, and is told the cure."""

import functools
import json

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import oarlock as ol
from tests.cost.helpers import CPU, compiled_bytes, estimate, floats, ops

TABLE = floats(10**6, 16)
TABLE_BYTES = 64 * 10**6
IDS = jax.ShapeDtypeStruct((64,), "int32")


def scatter(table, ids):
    return table.at[ids].add(1.0)


def lookup_and_update(embedding, state, ids):
    return embedding.update(state, ids, embedding.lookup(state, ids))


@pytest.mark.parametrize("hardware", [CPU, "h100", "tpu-v5e"], ids=["cpu", "gpu", "tpu"])
def test_the_copy_of_tables_is_counted_and_named(hardware):
    trained = ol.Table("trained", 10**6, 32, ol.optim.Adagrad(0.1))
    frozen = ol.Table("frozen", 10**6, 8, None)
    embedding = ol.Embedding({"a": ol.Feature(trained), "b": ol.Feature(frozen)})
    step = functools.partial(lookup_and_update, embedding)
    state = jax.eval_shape(embedding.init, jax.random.key(0))
    ids = embedding.prepare({"a": np.arange(100), "b": np.arange(100)})
    state_bytes = 4 * 10**6 * (32 + 32 + 8)

    cost = estimate(step, state, ids, hardware=hardware)
    donated = estimate(step, state, ids, hardware=hardware, donate_argnums=0)
    assert cost.peak_memory_bytes == pytest.approx(2 * state_bytes, rel=0.01)
    assert cost.time_s - donated.time_s > 2 * state_bytes / cost.hardware.memory_bytes_per_s * 0.99
    (missed,) = cost.missed_donations
    assert (missed.argnums, missed.donate_argnums) == ((0,), (0,))
    assert missed.bytes == pytest.approx(state_bytes, rel=0.01)
    assert missed.largest == cost.alive_at_peak[0].name
    assert missed.saved_time_s == cost.time_s - donated.time_s
    assert missed.saved_memory_bytes == cost.peak_memory_bytes - donated.peak_memory_bytes
    assert "Not donated: Every call makes a new copy of 288 MB of argument 0." in str(cost)
    assert "donate_argnums=0," in str(cost)
    assert json.loads(json.dumps(cost.to_dict()))["missed_donations"][0]["donate_argnums"] == [0]
    assert (cost + cost).missed_donations == (missed, missed)
    assert (donated.missed_donations, "donate" in str(donated).lower()) == ((), False)


UPDATES = {
    "scatter": scatter,
    "elementwise": lambda table, ids: 0.9 * table,
    "unchanged": lambda table, ids: (table, ids + 1),
    "reshaped": lambda table, ids: scatter(table.reshape(-1), ids).reshape(table.shape),
    "slice": lambda table, ids: lax.dynamic_update_slice(table, table[:2], ids[:2]),
    "loop": lambda table, ids: lax.fori_loop(0, 5, lambda _, t: scatter(t, ids), table),
    "while": lambda table, ids: lax.while_loop(
        lambda t: t[0, 0] < 3, lambda t: scatter(t, ids), table
    ),
    "branch": lambda table, ids: lax.cond(ids[0] > 0, scatter, lambda t, _: t, table, ids),
    "donated only inside": lambda table, ids: jax.jit(scatter, donate_argnums=0)(table, ids),
    "jitted": jax.jit(scatter),
}


@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_every_kind_of_update_is_copied_once_as_the_compiler_does(update):
    cost = estimate(update, TABLE, IDS, hardware=CPU)
    real_bytes = compiled_bytes(update, TABLE, IDS, donate_argnums=())
    assert cost.peak_memory_bytes == pytest.approx(real_bytes, rel=0.01)
    assert cost.bytes_accessed == pytest.approx(2 * TABLE_BYTES, rel=0.01)
    (missed,) = cost.missed_donations
    assert (missed.donate_argnums, missed.bytes) == ((0,), TABLE_BYTES)
    real_saving = real_bytes - compiled_bytes(update, TABLE, IDS)
    assert missed.saved_memory_bytes == pytest.approx(real_saving, rel=0.01)


def test_a_copy_has_the_line_of_its_update():
    (copy,) = ops(estimate(scatter, TABLE, IDS), "copy")
    assert (copy.file, copy.line) == (__file__, scatter.__code__.co_firstlineno + 1)


@pytest.mark.parametrize(
    "jitted",
    [
        jax.jit(scatter, donate_argnums=0),
        functools.partial(jax.jit(scatter, donate_argnums=0)),
        eqx.filter_jit(scatter, donate="all"),
    ],
    ids=["jit", "partial", "equinox"],
)
def test_a_jitted_function_keeps_its_donations(jitted):
    cost = estimate(jitted, jnp.zeros((10**5, 16)), jnp.arange(64))
    assert (ops(cost, "copy"), cost.missed_donations) == ([], ())


def test_the_cure_keeps_what_is_donated_already():
    def step(batch, params, moments):
        grads = jax.grad(lambda w: jnp.tanh(batch @ w).sum())(params)
        updates, moments = optax.adam(0.1).update(grads, moments)
        return optax.apply_updates(params, updates), moments

    params = floats(1024, 1024)
    args = floats(1024, 1024), params, jax.eval_shape(optax.adam(0.1).init, params)
    assert "of argument 1 and argument 2." in str(estimate(step, *args))
    cost = estimate(step, *args, donate_argnums=2)
    assert [(m.argnums, m.donate_argnums) for m in cost.missed_donations] == [((1,), (1, 2))]
    assert "donate_argnums=(1, 2)," in str(cost)


def test_a_table_that_is_only_read_is_not_named():
    def step(teacher, student, ids):
        return student.at[ids].add(teacher[ids])

    (missed,) = estimate(step, TABLE, TABLE, IDS).missed_donations
    assert missed.donate_argnums == (1,)


def test_a_sharded_table_is_copied_on_each_device():
    mesh = AbstractMesh((8,), ("x",), axis_types=(AxisType.Auto,))
    table = jax.ShapeDtypeStruct(TABLE.shape, "float32", sharding=NamedSharding(mesh, P("x")))
    manual = jax.shard_map(scatter, mesh=mesh, in_specs=(P("x"), P("x")), out_specs=P("x"))
    for step in (scatter, manual):
        (missed,) = estimate(step, table, IDS).missed_donations
        assert missed.bytes == TABLE_BYTES / 8
        assert missed.saved_memory_bytes == pytest.approx(missed.bytes, rel=0.01)


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (scatter, (floats(1000, 16), IDS)),
        (lambda table, ids: table[ids], (TABLE, IDS)),
        (jnp.matmul, (floats(4096, 4096), floats(4096, 4096))),
        (jax.grad(lambda w, x: (x @ w).var()), (floats(4096, 4096), floats(8, 4096))),
        (lambda b, x: b + (x @ x.T).sum(), (floats(10**6), floats(10**5, 64))),
    ],
    ids=["small", "lookup", "product", "gradient", "small beside the rest"],
)
def test_no_advice_where_donating_would_not_help(function, args):
    assert estimate(function, *args).missed_donations == ()


def test_measuring_names_it_too():
    cost = ol.cost.measure(scatter, floats(10**5, 16), IDS, hardware=CPU, repeats=1)
    assert cost.peak_memory_bytes == pytest.approx(2 * 6.4e6, rel=0.01)
    assert cost.missed_donations[0].donate_argnums == (0,)
