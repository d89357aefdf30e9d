"""Small programs. A faulty one has `# fault` on the line to blame, and says what else to expect."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax
from jax.sharding import Mesh, NamedSharding

import oarlock as ol

FAULTY, HEALTHY = [], []
#: Its element 1 is zero, and element 2 negative.
X = np.float32([1, 0, -2, 3])
CAUSAL = np.tri(4, dtype=bool)


def faulty(make):
    """Registers a function that returns a program, its arguments, and fields of its diagnosis."""
    FAULTY.append(make)
    return make


def healthy(make):
    """Registers a function that returns a program whose result is fine, and its arguments."""
    HEALTHY.append(make)
    return make


def mesh():
    return Mesh(jax.devices("cpu")[:8], "x")


def on_shards(function, out=P("x"), **options):  # noqa: B008
    return jax.shard_map(function, mesh=mesh(), in_specs=P("x"), out_specs=out, **options)


def ones_but(shape, values):
    """Returns an array of ones, except for `values`, which maps indices to numbers."""
    array = np.ones(shape, np.float32)
    for index, value in values.items():
        array[index] = value
    return array


def table_step(loss, row=1.0, rate=0.1, mesh=None, rows=40, **options):
    """A donating step, and its arguments. Row 5 is given, and is in the batch."""
    table = ol.Table("item", rows, 4, ol.optim.SGD(rate), **options)
    embedding = ol.Embedding(ol.Feature(table), mesh)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, ids):
        vectors = embedding.lookup(state, ids)
        return embedding.update(state, ids, jax.grad(loss)(vectors))

    state = embedding.init(jax.random.key(0), weights={"item": ones_but((rows, 4), {5: row})})
    return step, (state, embedding.prepare(np.arange(8)))


@faulty
def log_of_a_negative():
    def f(x):
        with jax.named_scope("head"):
            y = jnp.log(x + 1)  # fault
        return y.sum()

    return f, (X,), {"primitive": "log", "scope": "head", "index": (2,), "shard": None}


@faulty
def sqrt_in_a_nested_jit_that_is_called_twice():
    def f(x):
        fine = jnp.linalg.norm(x)
        return fine + jax.jit(jnp.sqrt)(x)  # fault

    return jax.jit(f), (X,), {"primitive": "sqrt", "backward": False}


@faulty
def zero_over_zero_under_vmap():
    def f(x):
        return x / jnp.abs(x)  # fault

    return jax.vmap(f), (X,), {"primitive": "div", "index": (1,)}


@faulty
def float16_overflow():
    def f(x):
        y = x.astype(jnp.float16) * 100
        z = y * y  # fault
        return z.astype(jnp.float32).mean()

    return f, (X,), {"primitive": "mul", "value": np.inf, "index": (3,)}


@faulty
def gradient_of_a_norm_at_zero():
    def f(x):
        length = jnp.linalg.norm(x)  # fault
        return 2 * length

    return jax.grad(f), (0 * X,), {"backward": True}


@faulty
def where_hides_the_gradient_of_a_log():
    def f(x):
        y = jnp.log(jnp.abs(x))  # fault
        return jnp.where(x > 0, y, 0).sum()

    return jax.value_and_grad(f), (X,), {"backward": True, "results": ("result[1]",)}


@faulty
def where_hides_the_gradient_of_a_sqrt():
    def f(x):
        y = jnp.sqrt(x - 0.5)  # fault
        return jnp.where(x > 0.5, y, 0).sum()

    return jax.grad(f), (X,), {"primitive": "sqrt", "backward": False}


@faulty
def iteration_7_of_a_scan():
    def body(total, x):
        return total + jnp.log(x), total  # fault

    return lambda xs: lax.scan(body, 0.0, xs), (ones_but(10, {7: 0, 9: -1}),), {"iteration": 7}


@faulty
def backward_iteration_3_of_a_scan():
    def body(total, x):
        return total + jnp.log(x), None  # fault

    def f(xs):
        return 0 * jnp.exp(lax.scan(body, 0.0, xs)[0])

    return jax.grad(f), (ones_but(10, {3: 0}),), {"iteration": 3, "backward": True}


@faulty
def a_scan_in_a_while_loop():
    def body(carry):
        i, total = carry
        inner = lambda total, j: (total + jnp.sqrt(5.5 - i - j), None)  # fault  # noqa: E731
        return i + 1, lax.scan(inner, total, jnp.arange(3.0))[0]

    def f(n):
        return lax.while_loop(lambda carry: carry[0] < n, body, (0.0, 0.0))

    return f, (6,), {"iterations": (4, 2)}


@faulty
def a_while_loop_under_vmap():
    def body(x):
        fine = jnp.log(x[0])
        return x[0] - 1, x[1] + fine + jnp.sqrt(4.5 - x[0])  # fault

    def f(n):
        return lax.while_loop(lambda x: x[0] > 0, body, (n, 0.0))

    return jax.vmap(f), (np.float32([1, 5]),), {"iteration": 0, "index": (1,)}


@faulty
def the_branch_that_is_taken():
    def other(x):
        return jnp.log(x)

    def taken(x):
        return jnp.arcsin(x)  # fault

    return lambda x: lax.cond(x[0] > 0, taken, other, x), (X,), {"primitive": "asin"}


@faulty
def a_custom_vjp():
    f = jax.custom_vjp(lambda x: 2 * x)
    f.defvjp(lambda x: (2 * x, x), lambda x, g: (g / x,))  # fault
    # jax 0.10 gives a backward rule's operations the line of the call.
    gradient = jax.grad(lambda x: f(x).sum())  # fault
    return gradient, (X,), {"primitive": "div", "backward": True}


@faulty
def a_custom_jvp():
    @jax.custom_jvp
    def f(x):
        return 2 * x

    @f.defjvp
    def _(primals, tangents):
        slope = jnp.log(primals[0])  # fault
        return f(*primals), slope * tangents[0]

    return jax.grad(lambda x: f(x).sum()), (X,), {"primitive": "log", "backward": True}


@faulty
def remat():
    @jax.checkpoint
    def f(x):
        y = jnp.sqrt(x * x)  # fault
        return jnp.sin(y).sum()

    return jax.grad(f), (X,), {"backward": True}


@faulty
def a_nan_that_goes_through_a_reference():
    def f(xs):
        total = jax.new_ref(jnp.sqrt(xs + 1))
        total[2] = 0.0

        def add(i, x):
            jax.ref.addupdate(total, i % 2, jnp.log(x + 1))  # fault
            return i + 1, None

        lax.scan(add, 0, xs)
        total[1] += total[0]
        return jax.freeze(total)[1:]

    return f, (X,), {"primitive": "log", "iteration": 2}


@faulty
def one_shard_of_8():
    def f(x):
        y = jnp.log(x)  # fault
        return lax.psum(y.sum(), "x")

    return on_shards(f, P()), (ones_but(16, {11: -1}),), {"shard": 5, "index": (1,)}


@faulty
def backward_in_a_scan_in_one_shard():
    def f(x):
        y = lax.map(lambda x: jnp.sqrt(x * x), x)  # fault
        return lax.pmean(y.sum(), "x")

    expected = {"shard": 6, "iteration": 1, "backward": True}
    return jax.grad(on_shards(f, P())), (ones_but(16, {13: 0}),), expected


@faulty
def one_shard_that_the_compiler_chose():
    def f(x):
        return jnp.sqrt(2 * x).sum()  # fault

    x = jax.device_put(ones_but((16, 2), {(7, 1): -1}), NamedSharding(mesh(), P("x")))
    return f, (x,), {"shard": 3, "index": (7, 1)}


@faulty
def one_shard_of_an_explicit_mesh():
    def f(w, x):
        harmless = jnp.where(x > 0, jnp.log(x), 0)
        y = jnp.sqrt(x[:, ::-1] + 2) @ w  # fault
        return jax.nn.log_softmax(y + harmless).sum()

    explicit = jax.make_mesh((8,), ("x",), devices=jax.devices("cpu")[:8])
    x = ones_but((8, 2), {(0, 0): -1, (6, 1): -3})
    w = jax.device_put(np.eye(2, dtype=np.float32), NamedSharding(explicit, P()))
    return f, (w, jax.device_put(x, NamedSharding(explicit, P("x")))), {"shard": 6}


@faulty
def an_exploding_table_row():
    def loss(vectors):
        return jnp.exp(vectors).sum()  # fault

    return *table_step(loss, row=1e4), {"primitive": "exp", "index": (5, 0)}


@faulty
def an_update_that_overflows_a_float16_row():
    embedding = ol.Embedding(ol.Feature(ol.Table("t", 9, 4, ol.optim.SGD(1e6), dtype="float16")))

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, ids):
        return embedding.update(state, ids, embedding.lookup(state, ids) + 1)  # fault

    args = embedding.init(jax.random.key(0)), embedding.prepare(np.arange(3))
    return step, args, {"primitive": "update", "scope": "update_t"}


@faulty
def an_infinite_row_of_a_plain_table():
    @functools.partial(jax.jit, donate_argnums=0)
    def step(table, ids):
        rows = table[ids]  # fault
        return table.at[ids].add(-0.1 * rows)

    table = jnp.array(ones_but((2**14, 4), {0: np.nan, 7: np.inf}))
    return step, (table, np.array([3, 7])), {"kind": "table", "input": "table", "index": (1, 0)}


@faulty
def an_index_out_of_range():
    def f(table, ids):
        return jnp.take(table, ids, axis=0).sum()  # fault

    return f, (np.ones((2**14, 4)), np.array([3, 2**14])), {"kind": "made", "primitive": "gather"}


@faulty
def a_flax_linen_model():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            y = nn.relu(nn.Dense(2, bias_init=nn.initializers.constant(-99))(x))
            return y / y.sum()  # fault

    model = Model()
    return model.apply, (jax.jit(model.init)(jax.random.key(0), X), X), {"scope": "Model"}


@faulty
def inside_a_flax_nnx_layer():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def f(layer, x):
        return layer(x).sum()  # fault

    layer = nnx.LayerNorm(4, epsilon=0, rngs=nnx.Rngs(0))
    return f, (layer, np.ones(4)), {"primitive": "rsqrt"}


@faulty
def inside_an_equinox_layer():
    @eqx.filter_jit
    @eqx.filter_grad
    def f(layers, x):
        x = layers[0](x)
        return layers[1](x).sum()  # fault

    layers = eqx.nn.Lambda(jnp.tanh), eqx.nn.RMSNorm(4, eps=0)
    return f, (layers, 0 * X), {"primitive": "rsqrt"}


@faulty
def an_optimizer():
    def f(grads):
        adam = optax.adam(0.1, eps=0)
        return adam.update(grads, adam.init(grads))  # fault

    return f, (X,), {"primitive": "div", "backward": False}


@faulty
def a_nan_in_the_batch():
    def f(mask, batch):
        y = batch["price"] * 2  # fault
        return jax.nn.softmax(y + mask) * batch["count"]

    batch = {"count": X, "price": ones_but(4, {2: np.nan})}
    expected = {"kind": "argument", "input": "batch['price']", "index": (2,)}
    return f, (np.float32([0, 0, -np.inf, -np.inf]), batch), expected


@faulty
def an_infinity_that_later_turns_into_nan():
    def f(x):
        y = jnp.exp(100 * x)  # fault
        return y / y.sum()

    return f, (X,), {"primitive": "exp", "value": np.inf}


@faulty
def an_infinity_before_a_nan_when_both_do_harm():
    def f(x):
        y = 1 / x  # fault
        return (y + jnp.sqrt(x)).sum()

    return f, (X,), {"primitive": "div"}


@faulty
def a_nan_after_a_masked_softmax():
    def f(x):
        weights = jax.nn.softmax(jnp.where(CAUSAL, jnp.outer(x, x), -jnp.inf))
        return jnp.log(weights @ x - 1).sum()  # fault

    return jax.value_and_grad(f), (X,), {"primitive": "log"}


@faulty
def a_nan_that_goes_through_the_softmax_with_a_computed_mask():
    def f(x):
        mask = jnp.log(CAUSAL * 1.0)
        scores = jnp.outer(x, jnp.sqrt(x))  # fault
        return jax.nn.softmax(mask + scores) @ x

    return f, (X,), {"primitive": "sqrt"}


@faulty
def an_overflow_that_meets_the_mask():
    def f(x):
        mask = jnp.where(CAUSAL, 0, -jnp.inf)
        scores = jnp.exp(40 * jnp.outer(x[::-1], x))  # fault
        return jax.nn.softmax(mask + scores)[0]

    return f, (np.float32([1, 1, 3, 1]),), {"primitive": "exp"}


@faulty
def a_row_that_is_all_masked():
    def f(x):
        masked = jnp.where(x > 9, x, -jnp.inf)  # fault
        return jax.nn.softmax(masked)

    return f, (X,), {"kind": "constant", "primitive": "select_n", "value": -np.inf}


@faulty
def two_nans_in_one_tensor_of_which_the_later_is_selected():
    def f(x):
        harmless = jnp.log(x + 1)
        harmful = jnp.sqrt(2 - x)  # fault
        both = jnp.outer(jnp.tanh(harmless + harmful), jnp.ones(3)) @ jnp.ones((3, 2))
        return jnp.where(x[:, None] > 0, both, 0).sum()

    return f, (X,), {"primitive": "sqrt", "index": (3,)}


@faulty
def one_line_that_is_harmless_in_early_iterations():
    def body(total, x):
        y = jnp.log(x)  # fault
        return total + 1, y

    def f(xs):
        return lax.scan(body, 0, xs)[1][4:].sum()

    return f, (ones_but(10, {0: -1, 2: 0, 7: -1}),), {"iteration": 7}


@faulty
def one_line_that_is_harmless_in_early_shards():
    def f(x):
        y = jnp.log(x)  # fault
        return lax.ppermute(y, "x", [(i, i + 1) for i in range(7)])

    return lambda x: on_shards(f)(x)[4:], (ones_but(8, {1: -1, 4: -1, 7: -1}),), {"shard": 4}


@faulty
def a_nan_beside_a_mask_that_is_returned():
    def f(x):
        masked = jnp.where(x > 0, x, -jnp.inf)
        return masked, jnp.sqrt(x)  # fault

    return f, (X,), {"primitive": "sqrt"}


@faulty
def a_nan_beside_padding_that_is_nan():
    def f(x, is_real):
        y = jnp.log(x)  # fault
        return jnp.sum(y, where=is_real)

    return f, (np.float32([np.nan, 1, -1]), np.array([False, True, True])), {"kind": "made"}


@healthy
def masked_attention():
    def f(x):
        return (jax.nn.softmax(jnp.where(CAUSAL, jnp.outer(x, x), -jnp.inf)) @ x).sum()

    return jax.value_and_grad(f), (X,)


@healthy
def a_mask_that_is_an_argument_and_is_handed_back():
    return lambda mask, x: (mask, jax.nn.logsumexp(x + mask)), (np.float32([0, 0, -np.inf, 0]), X)


@healthy
def the_unselected_side_of_a_where():
    return lambda x: jnp.where(x > 0, jnp.log(x), 0), (X,)


@healthy
def a_sigmoid_whose_exp_overflows():
    return lambda x: 1 / (1 + jnp.exp(-100 * x)), (X,)


@healthy
def missing_values():
    return lambda x: (jnp.nanmean(x), jnp.nan_to_num(x).var()), (ones_but(4, {1: np.nan}),)


@healthy
def max_pooling():
    def f(x):
        return lax.reduce_window(x, -jnp.inf, lax.max, (2,), (1,), "SAME").sum()

    return jax.value_and_grad(f), (X,)


@healthy
def a_running_maximum():
    return lambda xs: lax.scan(lambda m, x: (jnp.maximum(m, x), x), -jnp.inf, xs), (X,)


@healthy
def a_branch_that_is_not_taken():
    return jax.vmap(lambda x: lax.cond(x > 0, jnp.log, jnp.sin, x)), (X,)


@healthy
def padding_on_one_shard():
    def f(x):
        return lax.psum(jnp.where(x > 0, 1 / x, 0).sum(), "x")

    return on_shards(f, P()), (ones_but(8, {7: 0}),)


@healthy
def a_nan_that_nothing_uses():
    return jax.grad(lambda x: (x * x).sum() + lax.stop_gradient(jnp.log(x)).sum()), (X,)


@healthy
def a_nan_in_a_row_that_is_not_touched():
    step, (state, ids) = table_step(lambda vectors: (vectors**2).sum())
    state = jax.tree.map(lambda x: x.at[20:].set(jnp.nan) if x.ndim == 2 else x, state)
    return step, (state, ids)


@healthy
def a_step_that_is_skipped_by_dropping_its_rows():
    def step(table, ids, grads):
        ids = jnp.where(jnp.isfinite(grads).all(), ids, len(table))
        return table.at[ids].add(grads, mode="drop")

    return step, (np.ones((2**14, 4), np.float32), np.array([1]), np.full((1, 4), np.nan))


@healthy
def random_numbers_and_a_solver():
    def f(key):
        return jnp.linalg.solve(jax.random.normal(key, (3, 3)), jnp.ones(3)), jax.random.split(key)

    return f, (jax.random.key(0),)
