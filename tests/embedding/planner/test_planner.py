"""Plans against exhaustive search and compiled programs, and the refusal of what cannot fit."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import oarlock as ol
from oarlock.cost import Traffic, host
from tests.cost.helpers import CPU, compiled_bytes, floats
from tests.embedding.helpers import SHARDINGS, wide
from tests.training.models import mesh_of

ADAGRAD, ROW_WISE = ol.optim.Adagrad(0.1), ol.optim.RowwiseAdagrad(0.1)


def embedding_of(tables, mesh=None, traffic=None, **changes):
    features = {t.name: ol.Feature(dataclasses.replace(t, **changes), "sum") for t in tables}
    return ol.Embedding(features, mesh, traffic=traffic)


@pytest.mark.parametrize("seed", [0, 1, wide(2), wide(3)])
def test_a_plan_is_within_5_percent_of_the_best_of_all(seed):
    rng = np.random.default_rng(seed)
    tables = [
        ol.Table(name, int(10 ** rng.uniform(1, 7.3)), int(rng.choice([32, 128])), ADAGRAD)
        for name in "abcd"
    ]
    ids = {table.name: float(rng.choice([1, 1, 5, 40])) for table in tables}
    traffic = Traffic(batch_size=int(rng.choice([2048, 65536])), ids_per_example=ids)
    site = {"hardware": ["h100", "v5p"][seed % 2], "devices": int(rng.choice([2, 8, 32]))}
    every = [
        embedding_of(
            dataclasses.replace(t, sharding=s) for t, s in zip(tables, chosen, strict=True)
        ).plan(traffic, **site)
        for chosen in itertools.product(SHARDINGS, repeat=len(tables))
    ]
    least = min(plan.memory_bytes for plan in every)
    for budget in (None, least, 1.05 * least, 1.5 * least, 10 * least):
        plan = embedding_of(tables).plan(traffic, memory_bytes=budget, **site)
        best = min(p.step_time_s for p in every if p.memory_bytes <= plan.budget_bytes)
        assert plan.fits
        assert best * 0.999 <= plan.step_time_s <= best * 1.05


@pytest.mark.parametrize(("sharding", "length"), [*zip(SHARDINGS, (1, 6, 1, 6), strict=True)])
def test_a_plans_memory_is_that_of_the_compiled_step(sharding, length):
    tables = [ol.Table(f"t{i}", 30_000 * (i + 1), 32, ADAGRAD) for i in range(3)]
    embedding = embedding_of(tables, mesh_of(4), sharding=sharding)

    def step(state, ids):
        return embedding.update(state, ids, jax.tree.map(jnp.sin, embedding.lookup(state, ids)))

    values = np.random.default_rng(0).integers(30_000, size=4096 * length)
    bags = values if length == 1 else ol.Bags(values, np.full(4096, length))
    ids = embedding.prepare({table.name: bags for table in tables})
    state = jax.jit(embedding.init).lower(jax.random.key(0)).compile().out_info
    traffic = Traffic(batch_size=4096, ids_per_example={table.name: length for table in tables})
    plan, real = embedding.plan(traffic, hardware=CPU, devices=4), compiled_bytes(step, state, ids)
    assert plan.memory_bytes == pytest.approx(real, rel=0.15)
    held = sum(
        4 * np.prod(leaf.sharding.shard_shape(leaf.shape))
        for leaf in jax.tree.leaves(state.storages)
    )
    assert plan.table_bytes == held


def test_size_optimizer_ids_and_skew_each_count():
    def plan(rows=10**7, optimizer=ADAGRAD, **traffic):
        embedding = embedding_of([ol.Table("t", rows, 64, optimizer)])
        return embedding.plan(Traffic(batch_size=8192, **traffic), hardware=CPU, devices=4)

    assert (plan(100).shardings, plan().shardings != {"t": "replicated"}) == (
        {"t": "replicated"},
        True,
    )
    for optimizer, floats_per_row in (
        (None, 64),
        (ROW_WISE, 65),
        (ADAGRAD, 128),
        (ol.optim.Adam(), 192),
    ):
        assert plan(optimizer=optimizer).table_bytes == 10**7 * floats_per_row
    assert plan(ids_per_example={"t": 20}).tables_time_s > 5 * plan().tables_time_s
    assert plan(vectors_per_example={"t": 20}).buffer_bytes > 10 * plan().buffer_bytes
    hot = plan(id_counts={"t": [1] * 100})
    assert hot.tables_time_s < plan().tables_time_s < plan(skew=0).tables_time_s


def test_the_dense_part_is_traced_for_each_devices_share():
    def dense(rows):
        def step(w, state, vectors):
            grads = jax.grad(lambda w, x: jnp.tanh(x @ w).sum(), (0, 1))(w, vectors)
            return w - grads[0], state, grads[1]

        return step, floats(64, 2**16), (), floats(rows, 64)

    embedding, traffic = (
        embedding_of([ol.Table("t", 10, 64, ADAGRAD)]),
        Traffic(batch_size=2**20, dense=dense),
    )
    plan = embedding.plan(traffic, hardware="h100", devices=16)
    step, *args = dense(2**16)
    cost = ol.cost.estimate(step, *args, hardware="h100", donate_argnums=(0, 1))
    assert (plan.compute_time_s, plan.dense_bytes) == (cost.time_s, cost.peak_memory_bytes)
    assert (plan.bottleneck, plan.rows_per_s) == ("compute", 2**20 / plan.step_time_s)
    fewest = plan.fewest_devices
    assert [embedding.plan(traffic, hardware="h100", devices=fewest - n).fits for n in (0, 1)] == [
        True,
        False,
    ]


def test_each_remedy_works():
    tables, traffic = [ol.Table("user", 400_000_000, 128, ADAGRAD)], Traffic(batch_size=4096)

    def plan(devices=4, budget=None, **changes):
        embedding = embedding_of(tables, **changes)
        return embedding.plan(traffic, hardware="a100", devices=devices, memory_bytes=budget)

    refused = plan()
    assert (refused.fits, refused.table_bytes, refused.fewest_devices) == (False, 102.4e9, 6)
    assert not plan(5).fits
    changed = {
        "6 devices": {"devices": 6},
        "row-wise Adagrad": {"optimizer": ROW_WISE},
        "16-bit tables": {"dtype": "bfloat16"},
    }
    assert [remedy.change for remedy in refused.remedies] == list(changed)
    for remedy in refused.remedies:
        changes, needed = changed[remedy.change], remedy.memory_bytes
        assert plan(**changes).fits
        assert plan(budget=needed, **changes).memory_bytes == needed
        assert not plan(budget=needed - 1, **changes).fits
    assert "It fits with row-wise Adagrad (51.6 GB a device)." in str(refused)
    assert [r.change for r in plan(2).remedies] == [
        "6 devices",
        "row-wise Adagrad and 16-bit tables",
    ]
    assert [r.change for r in plan(8, sharding="replicated").remedies] == [
        "sharding left to the planner"
    ]


def test_an_embedding_takes_the_planners_choice_and_keeps_the_users():
    tables = [
        ol.Table("small", 20, 16, ADAGRAD),
        ol.Table("large", 10**7, 16, ADAGRAD),
        ol.Table("given", 30, 8, ADAGRAD, sharding="columns"),
    ]
    traffic = Traffic(batch_size=16384, ids_per_example={"small": 30})
    embedding = embedding_of(tables, mesh_of(4), traffic)
    assert embedding.shardings == embedding.plan(traffic, hardware=CPU, devices=4).shardings
    assert embedding.shardings["given"] == "columns"
    assert embedding.shardings["small"] == "replicated" != embedding.shardings["large"]


def test_what_cannot_fit_is_refused_before_anything_is_allocated(monkeypatch):
    monkeypatch.setattr(host, "memory_bytes", lambda with_swap: 10**9)
    tables = [ol.Table("user", 3_000_000, 64, ADAGRAD)]
    message = r"needs 1.54 GB .* has 1.00 GB.*'user': 3,000,000 rows x 64.*row-wise Adagrad \(78"
    with pytest.raises(ValueError, match=message):
        embedding_of(tables).init(jax.random.key(0))
    with pytest.raises(ValueError, match=message):
        ol.Trainer(print, {}, optax.sgd(1), embedding=embedding_of(tables))
    with pytest.raises(ValueError, match="each of the 2 devices that share this machine's memory"):
        embedding_of(tables, mesh_of(2), Traffic(batch_size=8))
    with pytest.raises(ValueError, match=r"tables 5.12 kB, buffers 5.\d+ GB"):
        embedding_of(tables, traffic=Traffic(batch_size=10**7), rows=10)


@pytest.mark.parametrize(
    ("traffic", "options", "message"),
    [
        ({"batch_size": 0}, {}, "batch_size must be between 1"),
        ({"skew": -1}, {}, "skew must be between"),
        ({"ids_per_example": {"t": -2}}, {}, "Feature 't': ids_per_example must be between"),
        ({"ids_per_example": {"tt": 2}}, {}, "names no feature: 'tt'. Did you mean 't'"),
        ({"ids_per_example": 2}, {}, "ids_per_example must be a dict"),
        ({"id_counts": {"t": [1] * 11}}, {}, "10 rows, but 11 id_counts"),
        ({"id_counts": {"t": [-1]}}, {}, "id_counts must be a list of counts"),
        ({"dense": lambda rows: print}, {}, r"dense must return \(step, params"),
        ({}, {"devices": 0}, "devices must be between 1"),
        ({}, {"devices": 65}, "batch_size of 64 leaves some of 65 devices without"),
        ({}, {"memory_bytes": 0}, "The memory of a device must be between"),
    ],
)
def test_refusals(traffic, options, message):
    embedding = embedding_of([ol.Table("t", 10, 4, ADAGRAD)])
    with pytest.raises((TypeError, ValueError), match=message):
        embedding.plan(Traffic(**{"batch_size": 64} | traffic), hardware="h100", **options)
