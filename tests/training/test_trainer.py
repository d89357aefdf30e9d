import os
import signal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import oarlock as ol
from oarlock.training import BinaryMetrics, EarlyStopping, RegressionMetrics
from oarlock.training._steps import Variant
from tests.training.models import (
    ADAM,
    SGD,
    assert_close,
    assert_equal,
    click_batches,
    click_loss,
    clicks,
    contents,
    descend,
    hook,
    line,
    line_batches,
    line_loss,
    mesh_of,
    records,
    saved,
)


@pytest.mark.parametrize("options", [{}, {"micro_batches": 3}, {"steps_per_loop": 1}], ids=str)
def test_steps_follow_numpy_on_batches_of_any_size(backend, options):
    batches, mesh = line_batches([7, 7, 2, 9, 1]), jax.sharding.Mesh(backend.devices, "x")
    with jax.default_matmul_precision("highest"):
        trainer = line(mesh=mesh, **options)
        trainer.train(batches, epochs=2)
    assert trainer.step == 10
    assert_close(trainer.params["w"], descend(batches * 2)[0])


def test_tables_learn_as_in_a_loop_of_ones_own_without_padding(backend):
    """Under momentum, even a zero gradient for a padding row would move it."""
    rule, batches = ol.optim.Momentum(0.3), click_batches([9, 9, 2])
    mesh = jax.sharding.Mesh(backend.devices[:3], "x")
    with jax.default_matmul_precision("highest"):
        trainer, embedding = clicks(mesh, rule, "rows", micro_batches=2)
        params, moments, (weights, _) = contents(trainer, embedding)
        trainer.train(batches, epochs=1)
        alone = ol.Embedding(embedding.features)
        with pytest.warns(UserWarning, match="sharding='rows', but the Embedding has no mesh"):
            state = alone.init(jax.random.key(0), weights={"t": weights})

        @jax.jit
        def step(params, moments, state, ids, clicked):
            def mean(params, vectors):
                return click_loss(params, {"vectors": vectors, "clicked": clicked}, None)[0].mean()

            grads = jax.grad(mean, (0, 1))(params, alone.lookup(state, ids))
            updates, moments = ADAM.update(grads[0], moments)
            return optax.apply_updates(params, updates), moments, alone.update(state, ids, grads[1])

        for batch in batches:
            ids = alone.prepare(batch["ids"])
            params, moments, state = step(params, moments, state, ids, batch["clicked"])
    expected = params, moments, (alone.weights(state, "t"), alone.slots(state, "t"))
    assert_close(contents(trainer, embedding), expected)


@pytest.mark.parametrize("devices", [1, 2])
def test_the_loop_updates_tables_in_place(devices):
    trainer, _ = clicks(mesh_of(devices), ol.optim.Adagrad(0.1, l2=0.1), "rows", rows=200_000)
    with trainer._run.feeder.prefetched(click_batches([8])) as infeed:
        program = trainer._run.steps.train.lower(
            trainer._run.state, [next(infeed)] * 4, 4, Variant()
        ).compile()
    assert program.memory_analysis().temp_size_in_bytes < 200_000 * 5 * 4 / 10


def test_loops_end_at_the_exact_step_and_host_calls_see_every_real_row(tmp_path):
    batches, calls = line_batches([4] * 6 + [1]), {}
    trainer = line(steps_per_loop=3, folder=tmp_path, metrics=RegressionMetrics)
    on_host = hook(after_step=lambda step, outputs: calls.update({step: outputs[1]}))
    trainer.train(batches, max_steps=8, hooks=[on_host], validation=batches)
    trainer.train(batches, max_steps=8)
    trainer.train(batches, steps=2, hooks=[on_host])
    assert_equal(calls, {i + 1: batch["y"] for i, batch in enumerate((batches * 2)[:10])})
    loops, losses = records(tmp_path, "train"), descend(batches)[1]
    assert [(r["step"], r["epoch"], r["rows"]) for r in loops] == [
        *[(3, 1, 12), (6, 1, 12), (7, 1, 1), (8, 2, 4), (10, 2, 8)]
    ]
    assert loops[0]["loss"] == pytest.approx(np.mean(losses[:3]))
    validations = records(tmp_path, "validation")
    assert [record["step"] for record in validations] == [7, 8]
    assert validations[0]["rmse"] ** 2 == pytest.approx(validations[0]["loss"])
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [(e.step, e.value) for e in events.Scalars("train/loss")] == [
        (r["step"], pytest.approx(r["loss"])) for r in loops
    ]


def test_a_time_starts_with_one_step_and_then_fills_its_loops(monkeypatch):
    now, ends = [0.0], []
    clock = type("Clock", (), {"monotonic": lambda: now[0]})
    for module in "_loop", "_stepping":
        monkeypatch.setattr(f"oarlock.training.{module}.time", clock)
    trainer = line(steps_per_loop="1m")
    compiled = trainer._run.steps.train

    def ten_seconds_a_step(state, batches, count, outputs):
        now[0] += 10.0 * int(count)
        return compiled(state, batches, count, outputs)

    trainer._run.steps.train = ten_seconds_a_step
    note = hook(after_loop=lambda trainer, record: ends.append(trainer.step))
    trainer.train(line_batches([2] * 30), max_steps=20, hooks=[note])
    assert ends == [6, 12, 18, 20]


def test_the_last_short_batch_is_evaluated_and_predicted(backend):
    logits, labels = np.float32([1] * 8 + [-1] * 2), np.ones(10)
    batches = [(logits[i : i + 4], labels[i : i + 4]) for i in range(0, 10, 4)]
    mesh = jax.sharding.Mesh(backend.devices, "x")
    trainer = ol.Trainer(
        lambda w, batch, key: (w * batch[0], batch),
        jnp.ones(()),
        SGD,
        mesh=mesh,
        metrics=BinaryMetrics,
    )
    result = trainer.evaluate(iter(batches))
    assert (result["rows"], result["accuracy"], result["loss"], result["auc"]) == (
        10,
        0.8,
        0.6,
        None,
    )
    predictions = list(trainer.predict(lambda w, batch: {"p": w * batch[0]}, batches))
    assert_equal(predictions, [{"p": batch[0]} for batch in batches])


def test_padding_stays_within_max_ids_per_batch():
    table = ol.Table("t", 5, 1, ol.optim.SGD(1.0), initializer=jax.nn.initializers.ones)
    embedding = ol.Embedding(ol.Feature(table, "sum", max_ids_per_batch=4))
    trainer = ol.Trainer(lambda p, batch, key: batch["vectors"][:, 0], {}, SGD, embedding=embedding)
    full, short = ({"ids": ol.Bags([0, 1, 2], lengths)} for lengths in ([1, 1, 1], [3]))
    assert trainer.evaluate([full, short]) == {"rows": 4, "loss": 1.5}
    with pytest.raises(ValueError, match="5 ids, over max_ids_per_batch=4"):
        trainer.evaluate([full, {"ids": ol.Bags([0] * 5, [5])}])


def test_early_stopping_keeps_the_best_and_remembers_its_patience(tmp_path):
    batches = line_batches([8] * 3)
    # The weights pass through this data's own on their way.
    held = [{"x": batch["x"], "y": batch["y"] * 0.55} for batch in batches]
    options = {"validation": held, "validate_every": 2, "early_stopping": EarlyStopping(patience=3)}
    line(folder=tmp_path, keep=1).train(batches, max_steps=8, **options)
    trainer = line(folder=tmp_path, keep=1)
    trainer.train(batches, **options)
    best = min(records(tmp_path, "validation"), key=lambda record: record["loss"])
    assert best["step"] < 8
    assert (trainer.best, trainer.step) == (best, best["step"] + 6)
    assert saved(tmp_path) == [str(best["step"]), str(trainer.step)]
    trainer.restore("best")
    assert trainer.evaluate(held, name="test")["loss"] == best["loss"]
    assert records(tmp_path, "test")[0]["step"] == best["step"]
    with pytest.raises(ValueError, match=r"at step \d, but .* has step \d+. Call restore"):
        trainer.train(batches, steps=1)


@pytest.mark.parametrize("value", [np.nan, 1e25], ids=["nan", "its square overflows"])
def test_a_non_finite_step_never_reaches_the_state(tmp_path, value):
    batches = click_batches([4] * 5)
    healthy, embedding = clicks()
    healthy.train(batches[:2], epochs=1)
    batches[2]["clicked"][0] = value
    trainer, _ = clicks(folder=tmp_path)
    with pytest.raises(FloatingPointError, match="Step 3 has"):
        trainer.train(batches, epochs=1)
    trainer, _ = clicks(folder=tmp_path, skip_non_finite=True)
    assert_equal(contents(trainer, embedding), contents(healthy, embedding))
    trainer.train(batches, epochs=1)
    healthy.train(batches[3:], epochs=1)
    assert (trainer.step, sum(r["skipped_steps"] for r in records(tmp_path, "train"))) == (5, 1)
    assert_equal(contents(trainer, embedding), contents(healthy, embedding))


def test_a_gpus_way_of_skipping_a_step_gives_the_same_state():
    batches = click_batches([4] * 3)
    batches[1]["clicked"][0] = np.nan
    branching, looping = (clicks(skip_non_finite=True) for _ in range(2))
    looping[0]._run.steps._platform = "gpu"
    for trainer, _ in branching, looping:
        trainer.train(batches, epochs=1)
    assert_close(contents(*looping), contents(*branching))


def test_a_state_that_the_optimizer_ruins_is_not_saved_but_a_mask_is(tmp_path):
    ruinous = optax.sgd(lambda step: jnp.where(step == 2, jnp.inf, 0.1))
    params = {"w": np.zeros(2, np.float32), "mask": np.float32([-np.inf])}
    trainer = ol.Trainer(line_loss, params, ruinous, folder=tmp_path, save_every=1, mesh=mesh_of(1))
    with pytest.raises(
        FloatingPointError, match=r"Step 3 was not saved.*params/.*Step 2 is intact"
    ):
        trainer.train(line_batches([4] * 3), epochs=1)
    assert saved(tmp_path) == ["1", "2"]


def test_any_pytree_with_state_of_its_own_under_the_bfloat16_policy(tmp_path):
    def loss(params, batch, key):
        assert params["net"].layers[0].weight.dtype == jnp.bfloat16
        predictions = jax.vmap(params["net"])(batch["x"].astype(jnp.bfloat16))
        changed = {"seen": params["seen"] + batch["is_real"].sum(), "key": key}
        return (predictions - batch["y"]) ** 2, None, params | changed

    def make():
        net = eqx.nn.MLP(2, "scalar", 8, 1, key=jax.random.key(0))
        params = {
            "net": net,
            "seen": jnp.int32(0),
            "key": jax.random.key(1),
            "third": jnp.float32(1 / 3),
        }
        return ol.Trainer(
            loss, params, ADAM, bfloat16=True, folder=tmp_path, mesh=mesh_of(2)
        ), params

    trainer, given = make()
    trainer.train(line_batches([8, 5]), epochs=15)
    losses = [record["loss"] for record in records(tmp_path, "train")]
    assert losses[-1] < losses[0] / 10
    assert (trainer.params["seen"], trainer.params["third"]) == (13 * 15, np.float32(1 / 3))
    assert (given["seen"], trainer.params["net"].layers[0].weight.dtype) == (0, jnp.float32)
    assert eqx.tree_equal(make()[0].params, trainer.params)


def test_running_statistics_are_neither_decayed_nor_rounded():
    # It lags behind the newest JAX.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    graph, params = nnx.split(nnx.BatchNorm(1, momentum=0.99, rngs=nnx.Rngs(0)))

    def loss(params, x, key):
        norm = nnx.merge(graph, params, copy=True)
        return norm(x)[:, 0] ** 2, None, nnx.state(norm)

    batches, optimizer = [np.float32([[99], [101]])] * 300, optax.adamw(0.01, weight_decay=0.5)
    options = {"bfloat16": True, "mesh": mesh_of(1)}
    trainer = ol.Trainer(loss, params, optimizer, untrained="/(mean|var)/", **options)
    trainer.train(batches, epochs=1)
    assert trainer.params["mean"][0] == pytest.approx(100 * (1 - 0.99**300), 1e-4)
    assert trainer.params["scale"][0] < 0.5
    with pytest.raises(ValueError, match=r"changes 'params/mean/.*untrained="):
        ol.Trainer(loss, params, optimizer).train(batches, epochs=1)


def test_an_optimizer_that_searches_gets_the_loss():
    trainer = line(optax.lbfgs())
    trainer.train(line_batches([16]), epochs=8)
    assert_close(trainer.params["w"], np.array([2, -1]))


def test_more_auc_is_better_and_a_baseline_may_be_logged_first(tmp_path):
    trainer, _ = clicks(folder=tmp_path, metrics=BinaryMetrics)
    batches = click_batches([32])
    baseline = trainer.evaluate(batches, name="baseline")
    trainer.train(batches, epochs=6, validation=batches, early_stopping=EarlyStopping("auc"))
    assert trainer.best["auc"] == max(r["auc"] for r in records(tmp_path, "validation"))
    assert trainer.best["auc"] > baseline["auc"] == records(tmp_path, "baseline")[0]["auc"]


def test_parameters_keep_their_sharding_through_a_checkpoint(tmp_path):
    def make(mesh):
        w = jax.device_put(np.zeros(2, np.float32), NamedSharding(mesh, jax.P("model")))
        return ol.Trainer(line_loss, {"w": w}, ADAM, mesh=mesh, folder=tmp_path)

    trainer = make(jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices("cpu")[:4]))
    trainer.train(line_batches([8]), epochs=2)
    restored = make(mesh_of(2))
    for own in (trainer, restored):
        assert own.optimizer_state[0].mu["w"].sharding.spec == jax.P("model")
    assert_equal(restored.optimizer_state, trainer.optimizer_state)


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)]
)
def test_a_signal_saves_and_leaves_a_validation_due(tmp_path, capsys, number, error):
    batches, before = line_batches([4] * 3), signal.getsignal(number)

    def interrupted(epoch):
        os.kill(os.getpid(), number)
        return batches

    with pytest.raises(error) as stop:
        line(folder=tmp_path).train(batches, epochs=1, validation=interrupted)
    assert getattr(stop.value, "code", 143) == 143
    assert "at step 3. It is saved in" in capsys.readouterr().err
    assert (saved(tmp_path), records(tmp_path, "validation")) == (["3"], [])
    assert signal.getsignal(number) == before
    line(folder=tmp_path).train(batches, epochs=1, validation=batches)
    assert [line(folder=tmp_path).best] == records(tmp_path, "validation")


def test_an_error_in_the_data_arrives_with_its_traceback():
    def read_my_file(epoch):
        yield from line_batches([4])
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine") as error:
        line().train(read_my_file, epochs=1)
    assert error.traceback[-1].name == "read_my_file"


ONE = line_batches([4])


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: line().train(ONE), "give epochs, max_steps or steps"),
        (lambda: line().train(iter(ONE), epochs=2), "cannot start again"),
        (lambda: line().train(ONE[0], epochs=1), "Put a single batch in a list"),
        (lambda: line().train([], epochs=1), "no batches in epoch 0"),
        (lambda: line().train([{"x": [1, 2], "y": [1]}], epochs=1), r"\['y'\] has 1 rows, but"),
        (lambda: line().train([{"x": ["a"]}], epochs=1), "must hold numbers"),
        (lambda: line().train([{"x": [2**32 + 7]}], epochs=1), "would cut to int32"),
        (lambda: line().train([{"x": [1.7e9 + 24]}], epochs=1), "would cut to float32"),
        (lambda: line().train([{"is_real": [1]}], epochs=1), "Give yours another name"),
        (lambda: line(loss=lambda p, b, k: p["w"].sum()).train(ONE, epochs=1), "a loss for each"),
        (lambda: line().train(ONE, validation=ONE, early_stopping=EarlyStopping("los")), "'loss'"),
        (lambda: line(untrained="bias"), "No name has the untrained pattern.*'params/w'"),
        (lambda: line(config={"a": {1}}), "JSON values, got {1}"),
        (lambda: line(steps_per_loop="soon"), "such as 30s"),
        (lambda: line(feed="sliced"), "'per_process'"),
        (lambda: line(metrics=BinaryMetrics()), "the class, not an instance"),
        (lambda: ol.Trainer(line_loss, {"w": 0.0}, SGD), "no floating-point array"),
        (lambda: clicks()[0].train(ONE, epochs=1), "ids under 'ids'"),
        (
            lambda: clicks(jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])),
            "explicit axes",
        ),
    ],
)
def test_mistakes_are_named(attempt, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attempt()
