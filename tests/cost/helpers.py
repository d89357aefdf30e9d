import functools

import jax
import jax.numpy as jnp
from jax import lax

import oarlock as ol
from oarlock.cost.devices import nominal

#: Like "local", without timing anything.
CPU = nominal("cpu", "cpu")
#: The bytes of `floats(512, 512)`.
MB = 4 * 512 * 512

estimate = functools.partial(ol.cost.estimate, hardware="h100")


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


def compiled_bytes(step, *args, donate_argnums=0):
    """The size of one device's buffers, by default with the first argument donated."""
    sizes = jax.jit(step, donate_argnums=donate_argnums).lower(*args).compile().memory_analysis()
    kept = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return kept + sizes.temp_size_in_bytes


def ops(cost, primitive):
    return [op for op in cost.ops if op.primitive == primitive]


def halving(x):
    """A loop whose trips depend on the data. Each has one product of 128 FLOPs."""
    return lax.while_loop(lambda x: x[0, 0] > 1, lambda x: x @ (jnp.eye(4) / 2), x)
