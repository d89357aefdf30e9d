"""A program from JAX's compilation cache has one id in its events, and another in the file."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

import oarlock as ol
from oarlock.profiler.formats.files import load

SMALL, LARGE = np.ones((16, 16), np.float32), np.ones((32, 32), np.float32)


def compiled(name, function, x):
    def named(x):
        return function(x)

    named.__name__ = name
    return jax.jit(named).lower(x).compile(), x


def record(folder, *programs):
    with ol.profiler.record(folder) as path:
        for program, x in programs:
            program(x).block_until_ready()
    return str(next(Path(path).iterdir()))


def described(profile):
    return {(op.program, op.name, op.category, op.source, op.flops) for op in profile.ops}


@pytest.fixture
def cache(tmp_path):
    settings = {"jax_enable_compilation_cache": True, "jax_compilation_cache_dir": str(tmp_path)}
    before = {name: jax.config.values[name] for name in settings}

    def apply(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    apply(settings)
    yield
    apply(before)


def test_a_cached_program_is_described_like_a_new_one(cache, tmp_path):
    def profile():
        program = compiled("cached", lambda x: jnp.tanh(x @ x), SMALL)
        return ol.profiler.read(record(tmp_path / "logs", program))

    new, loaded = [profile() for _ in range(2)]
    # The same id shows that the second was not compiled again.
    assert loaded.ops[0].program_id == new.ops[0].program_id
    assert described(loaded) == described(new)
    assert all(op.source and op.flops for op in loaded.ops)


def renumbered(path, is_wanted):
    """The profile, with some of its programs stored under each other's ids or under new ones."""
    trace = load(path)
    ids = [key for key, program in trace.programs.items() if is_wanted(program.name)]
    programs = [trace.programs[key] for key in ids]
    trace.programs = dict(zip([*ids[1:], "1000000"], programs, strict=True))
    return ol.profiler.Profile(path, [trace], None)


def test_an_id_that_is_another_programs_does_not_mislead(tmp_path):
    path = record(
        tmp_path,
        compiled("shifted_a", lambda x: x @ x, SMALL),
        compiled("shifted_b", lambda x: x @ x, LARGE),
        compiled("shifted_b", lambda x: jnp.sort(x), LARGE),
    )
    profile = renumbered(path, lambda name: name.startswith("jit_shifted"))
    assert described(profile) == described(ol.profiler.read(path))


def test_namesakes_that_cannot_be_told_apart_have_unknown_work(tmp_path):
    programs = [compiled("twin", jnp.tanh, x) for x in (SMALL, LARGE)]
    trace = load(record(tmp_path, *programs))
    trace.programs = {f"100000{key}": program for key, program in trace.programs.items()}
    ops = ol.profiler.Profile("twins", [trace], None).ops
    assert [(op.category, op.flops, op.shape) for op in ops] == 2 * [("elementwise", None, None)]
    assert all(op.scope == "jit(twin)/tanh" for op in ops)
