"""Everything that is undocumented in JAX, or that differs between the supported versions."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

_ELEMENTWISE = frozenset(
    """abs add and bitcast_convert_type clamp convert_element_type copy cos div eq erf_inv exp ge
    gt integer_pow le log log1p lt max min mul ne neg or pow reduce_precision rsqrt
    select_n shift_right_logical sign sin sqrt square sub tanh xor""".split()  # noqa: SIM905
)


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def current_trace() -> object:
    """A token that is equal for two calls made under the same JAX transformation."""
    return core.get_opaque_trace_state()


def is_elementwise(function: Callable[[jax.Array], jax.Array], key: jax.Array) -> bool:
    """Whether each element of `function(key)` depends only on its random bits and on scalars."""
    closed = jax.make_jaxpr(function)(key)
    shape = closed.out_avals[0].shape

    def is_array(value: Any) -> bool:
        return value.aval.size > 1 and not jnp.issubdtype(value.aval.dtype, jax.dtypes.prng_key)

    def holds(jaxpr: Any) -> bool:
        made = set(jaxpr.invars)
        for equation in jaxpr.eqns:
            inputs, outputs = (
                list(filter(is_array, v)) for v in (equation.invars, equation.outvars)
            )
            name = equation.primitive.name
            if name == "jit":
                known = holds(equation.params["jaxpr"].jaxpr)
            elif name == "random_bits":
                known = equation.invars[0].aval.size == 1
            else:
                known = name in _ELEMENTWISE or name == "broadcast_in_dim" or not inputs + outputs
            if (
                not known
                or not all_made(inputs, made)
                or any(v.aval.shape != shape for v in outputs)
            ):
                return False
            made.update(outputs)
        return all_made(list(filter(is_array, jaxpr.outvars)), made)

    def all_made(values: list[Any], made: set[Any]) -> bool:
        # Any other array is a constant, which may differ from element to element.
        return all(not isinstance(v, core.Literal) and v in made for v in values)

    return not any(getattr(c, "size", 1) > 1 for c in closed.consts) and holds(closed.jaxpr)


def resized(function: Callable[[jax.Array], jax.Array], key: jax.Array, shape: Any) -> jax.Array:
    """A `function` that `is_elementwise`, with another shape for each of its arrays."""
    closed = jax.make_jaxpr(function)(key)
    whole = closed.out_avals[0].shape

    def run(closed: Any, *args: Any) -> list[Any]:
        jaxpr = closed.jaxpr
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *args], strict=True))

        def read(variables: Any) -> list[Any]:
            return [v.val if isinstance(v, core.Literal) else values[v] for v in variables]

        for equation in jaxpr.eqns:
            primitive, params, inputs = equation.primitive, equation.params, read(equation.invars)
            if primitive.name == "jit":
                results = run(params["jaxpr"], *inputs)
            else:
                params = params | ({"shape": shape} if params.get("shape") == whole else {})
                results = primitive.bind(*inputs, **primitive.get_bind_params(params))
                results = results if primitive.multiple_results else [results]
            values.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    return run(closed, key)[0]


def read_arguments(function: Callable[..., Any], *args: Any) -> Any:
    """For each leaf of `args`, whether `function` does anything with it."""
    jaxpr = jax.make_jaxpr(function)(*args).jaxpr
    read = set(map(id, [*jaxpr.outvars, *(v for equation in jaxpr.eqns for v in equation.invars)]))
    return jax.tree.unflatten(jax.tree.structure(args), [id(v) in read for v in jaxpr.invars])


def profiler_session(options: Any) -> Any:
    """Records until its `stop()`, which gives the XSpace in half the time of `stop_trace`.

    If another session was under way, it is `stop` that raises a RuntimeError.
    """
    from jax._src.lib import _profiler

    # A TPU's tracer is found only once its backend has started.
    jax.devices()
    return _profiler.ProfilerSession(options)


def coordination_client() -> Any:
    """The key-value store that `jax.distributed.initialize` has connected to."""
    from jax._src import distributed

    return distributed.global_state.client


def coordinator_address() -> str:
    from jax._src import distributed

    return str(distributed.global_state.coordinator_address)


def bind_cpu_collectives(address: str) -> None:
    """Make Gloo listen on `address`, and not on whatever this machine's name resolves to."""
    from jaxlib import _jax

    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname=address
    )


def default_device() -> Any:
    """This thread's `jax.default_device`, or None."""
    return jax.default_device.value


@contextlib.contextmanager
def without_source_locations() -> Iterator[None]:
    """Programs that are lowered meanwhile do not name the files that they were traced from."""
    name = "jax_traceback_in_locations_limit"
    before = jax.config.values[name]
    jax.config.update(name, 0)
    try:
        yield
    finally:
        jax.config.update(name, before)


def first_device() -> Any:
    """Where this thread's new arrays go."""
    device = default_device()
    return device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]
