import jax

from oarlock.cost.devices import nominal

#: Like "local", without timing anything.
CPU = nominal("cpu", "cpu")


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


def compiled_bytes(step, *args):
    """One device's buffers, with the first argument donated."""
    sizes = jax.jit(step, donate_argnums=0).lower(*args).compile().memory_analysis()
    kept = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return kept + sizes.temp_size_in_bytes
