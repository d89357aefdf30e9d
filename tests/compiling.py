"""A pytest plugin that chooses how XLA compiles for each test. Tests mostly wait for XLA.

XLA reads XLA_FLAGS once. So that one process can run tests of every mode, the options go into
each compilation instead, and the variable is set only for the processes that a test starts.
"""

import functools
import os
from dataclasses import dataclass

import jax
import pytest
from jax._src import compiler
from jax.experimental.compilation_cache import compilation_cache


@dataclass(frozen=True)
class Mode:
    #: LLVM's level. XLA's own passes all run at any level.
    llvm_level: int
    #: XLA's older generator of CPU code takes a third of the time of the one that users get.
    has_older_generator: bool
    #: A cached program has the source lines of whichever test compiled it first.
    is_cached: bool


QUICK = Mode(llvm_level=0, has_older_generator=True, is_cached=True)
BY_MARKER = {
    "optimised": Mode(llvm_level=2, has_older_generator=True, is_cached=True),
    "as_users_compile": Mode(llvm_level=0, has_older_generator=False, is_cached=False),
}
#: The marker that a folder's tests have by default.
BY_FOLDER = {
    "cli": "optimised",
    "fitting": "optimised",
    "cost": "as_users_compile",
    "profiler": "as_users_compile",
}
SHARED_FLAGS = "--xla_llvm_disable_expensive_passes=true --xla_cpu_parallel_codegen_split_count=1"
OLDER_GENERATOR_FLAG = "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"
OLDER_GENERATOR_OPTION = {"xla_cpu_use_fusion_emitters": False}


class Compiling:
    def __init__(self):
        # A worker inherits the variable as the main process has extended it.
        self.flags = os.environ.setdefault("OARLOCK_TEST_XLA_FLAGS", os.getenv("XLA_FLAGS", ""))
        os.environ["XLA_FLAGS"] = f"{SHARED_FLAGS} {self.flags}"
        self.mode = None
        self.default_options = compiler.get_compile_options
        compiler.get_compile_options = self.options

    def options(self, *args, env_options_overrides=None, **kwargs):
        overrides = {}
        if self.mode is not None:
            overrides["xla_backend_optimization_level"] = self.mode.llvm_level
            if self.mode.has_older_generator:
                overrides |= self.older_generator
        overrides |= env_options_overrides or {}
        return self.default_options(*args, env_options_overrides=overrides, **kwargs)

    @functools.cached_property
    def older_generator(self):
        """The option that selects it, or none for a release of XLA that has dropped it."""
        self.mode = None
        try:
            jax.jit(lambda: 0, compiler_options=OLDER_GENERATOR_OPTION)()
        except jax.errors.JaxRuntimeError:
            return {}
        return OLDER_GENERATOR_OPTION

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        mode = mode_of(item)
        if mode == self.mode:
            return
        # Asking also starts XLA, which must not see the flags below.
        has_older_generator = bool(self.older_generator) and mode.has_older_generator
        flags = [SHARED_FLAGS, f"--xla_backend_optimization_level={mode.llvm_level}", self.flags]
        if has_older_generator:
            flags.insert(0, OLDER_GENERATOR_FLAG)
        os.environ["XLA_FLAGS"] = " ".join(flags)
        jax.config.update("jax_enable_compilation_cache", mode.is_cached)
        compilation_cache.reset_cache()
        self.mode = mode


def mode_of(item):
    folders = item.path.relative_to(item.config.rootpath).parts[:-1]
    markers = [marker.name for marker in item.iter_markers()]
    markers += [BY_FOLDER.get(folder) for folder in folders]
    return next((BY_MARKER[name] for name in markers if name in BY_MARKER), QUICK)


def pytest_configure(config):
    config.addinivalue_line("markers", "optimised: trains for long enough to repay LLVM's passes.")
    config.addinivalue_line("markers", "as_users_compile: looks at compiled programs or profiles.")
    # Naming a folder keeps the programs from one run of the tests to the next.
    folder = os.getenv("OARLOCK_TEST_PROGRAMS") or f"{os.environ['XDG_CACHE_HOME']}/tests"
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    config.pluginmanager.register(Compiling())
