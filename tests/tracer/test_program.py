"""What the tracer leaves as it is: compilation, shardings, donation, tables and effects."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import io_callback
from jax.sharding import Mesh, NamedSharding

import oarlock as ol
from oarlock.tracer import _interpreter, point, trace
from tests.tracer.programs import X, mesh, ones_but, table_step

pytestmark = pytest.mark.as_users_compile


def test_it_compiles_once_and_keeps_shardings_donation_and_static_arguments(caplog):
    split, calls = NamedSharding(mesh(), P("x")), []

    @functools.partial(jax.jit, static_argnums=2, donate_argnums=0, out_shardings=(split, None))
    def step(w, rate, power):
        calls.append(power)
        return jnp.sqrt(w - rate) ** power, w.sum()

    traced, w = trace(step, "norm"), jax.device_put(np.full(8, 3, np.float32), split)
    w = traced(w, 1, 2)[0][0]
    with jax.log_compiles():
        (after, _), found = traced(w, 0, 2)
    assert not caplog.records
    assert (calls, w.is_deleted(), after.sharding, found.step) == ([2], True, split, 1)
    # The replay has the argument that was donated.
    (_, total), found = traced(after, 9, 2)
    assert (found.first_bad.primitive, calls) == ("sqrt", [2])
    assert found.first_bad.operands[0].min == pytest.approx(total / 8 - 9)


def test_arguments_and_results_need_not_be_arrays():
    def f(x, size, *, activation, name):
        return {name: activation(x[:size]), "size": size}

    result, _ = trace(f)(X, 2, activation=jnp.negative, name="y")
    assert (result["y"].tolist(), result["size"]) == ([-1, 0], 2)
    with pytest.raises(TypeError, match="outermost"):
        jax.grad(lambda x: trace(jnp.sum)(x)[0])(X)


def test_an_nnx_step_changes_its_variables_and_shared_ones_stay_shared():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Tied(nnx.Module):
        def __init__(self):
            self.first = self.second = nnx.Param(jnp.float32(2))

    @nnx.jit
    def step(model, x):
        loss, grads = nnx.value_and_grad(lambda m: jnp.sqrt(m.first * m.second * x))(model)
        model.first[...] -= 0.25 * grads.first[...]
        return loss

    traced, model = trace(step, level=0), Tied()
    assert [traced(model, 4.0)[0] for _ in range(2)] == [4, 3]
    assert model.second[...] == 1
    loss, found = traced(model, 0.0)
    assert (loss, found.first_bad.backward) == (0, True)
    assert found.first_bad.results == ("model.first.value",)


def test_a_trace_point_compiles_to_nothing():
    def text(mark):
        return jax.jit(jax.grad(lambda x: jnp.sin(mark(x * x)).sum())).lower(X).as_text()

    assert text(lambda x: point(x, "square")) == text(lambda x: x)


@pytest.mark.parametrize("kernels", ["native", "xla"])
def test_tables_stay_in_place_and_are_not_read_whole(kernels):
    table = ol.Table("t", 2**16, 8, ol.optim.Adagrad(0.1))
    embedding = ol.Embedding(ol.Feature(table), kernels=kernels)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def steps(state, plain, ids):
        for _ in range(2):
            state = embedding.update(state, ids, embedding.lookup(state, ids) + 1)
            plain = plain.at[np.arange(3)].add(1)
        return state, plain

    shapes = jax.eval_shape(lambda: (embedding.init(jax.random.key(0)), jnp.zeros((2**16, 8))))
    args = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    (program, _), arrays = trace(steps, level=7).specialize(*args, embedding.prepare(np.arange(3)))
    memory = program.compiled.lower(None, *arrays).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2**16
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < 2**16


@pytest.mark.parametrize("loop", ["scan", "while"])
def test_a_row_that_explodes_in_a_loop_of_steps_on_a_donated_table(loop):
    step, (state, ids) = table_step(lambda vectors: -jnp.exp(vectors).sum(), row=2.0, rate=1.0)

    @functools.partial(jax.jit, donate_argnums=0)
    def steps(state, count):
        return lax.fori_loop(0, 5 if loop == "scan" else count, lambda _, s: step(s, ids), state)

    # Row 5 goes from 2 to 9.4 and to 12,000.
    bad = trace(steps, level=0)(state, 5)[1].first_bad
    assert (bad.primitive, bad.iteration) == ("exp", 2)
    assert bad.operands[0].max == pytest.approx(2 + np.exp(2) + np.exp(2 + np.exp(2)), 1e-5)
    assert state.storages[0].weights.is_deleted()


def test_a_bad_row_of_a_sharded_table_that_is_exchanged_in_rounds():
    grid = Mesh(jax.devices("cpu")[:2], "x")
    embedding = ol.Embedding(
        ol.Feature(ol.Table("t", 256, 2, ol.optim.SGD(1.0), sharding="rows")), grid
    )

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, ids):
        return embedding.update(state, ids, jnp.log(embedding.lookup(state, ids)))

    traced, ids = trace(step, level=0), embedding.prepare(np.arange(256))
    weights = ones_but((256, 2), {200: -1})
    state, found = traced(embedding.init(jax.random.key(0), weights={"t": weights}), ids)
    assert " while[" in str(step.trace(state, ids).jaxpr)
    assert (found.first_bad.primitive, found.first_bad.index, found.first_bad.shard) == (
        "log",
        (200, 0),
        1,
    )
    bad = traced(state, ids)[1].first_bad
    assert (bad.kind, bad.primitive, bad.scope, bad.file) == (
        "table",
        "lookup",
        "lookup_t",
        __file__,
    )


def test_a_replay_repeats_no_effect():
    seen = []

    def read():
        seen.append("read")
        return np.float32(-2 * seen.count("read"))

    def f(x):
        jax.debug.callback(lambda: seen.append("told"), ordered=True)
        return jnp.log(x * io_callback(read, jax.ShapeDtypeStruct((), np.float32), ordered=True))

    bad = trace(f)(1.0)[1].first_bad
    jax.effects_barrier()
    assert (sorted(seen), bad.operands[0].min) == (["read", "told"], -2)


def test_what_cannot_be_entered_runs_whole_and_is_listed(monkeypatch):
    def f(x):
        solved = jnp.linalg.solve(jnp.eye(4), x)
        return lax.map(jnp.log, solved)

    def refuse(*_):
        raise NotImplementedError("a newer scan")

    monkeypatch.setattr(_interpreter.Interpreter, "_scan", refuse)
    result, found = trace(f)(X)
    np.testing.assert_array_equal(result, jax.jit(f)(X))
    assert [text.split(".")[0] for text in found.untraced] == ["custom_linear_solve", "scan"]
    assert "a newer scan" in found.report()
    assert found.first_bad.primitive == "scan"
    assert "could not be entered" in found.tensors[-1].reason


def test_an_infinity_is_followed_to_its_first_nan():
    def f(x):
        y = jnp.exp(100 * x)
        return y / y.sum()

    bad = trace(f)(X)[1].first_bad
    assert bad.first_nan == f"{__file__}:{bad.line + 1}"
    assert str(bad).splitlines()[:4] == [
        f"+inf was made by exp at {__file__}:{bad.line}",
        "    y = jnp.exp(100 * x)",
        "  forward pass; index [0]",
        "  input 0: float32[4]: from -200 to 300, 1 zero",
    ]
