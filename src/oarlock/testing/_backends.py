"""The backends that tests can run on. JAX is imported only once a test needs it."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from importlib import metadata
from typing import Any

VIRTUAL_CPU = "cpu_multi"
VIRTUAL_DEVICES = 8

DTYPE_GROUPS = {
    "floating": ("float16", "bfloat16", "float32", "float64"),
    "integer": ("int8", "uint8", "int32", "int64"),
    "complex": ("complex64", "complex128"),
}
WIDE_DTYPES = ("float64", "int64", "uint64", "complex128")
_ALL_DTYPES = (*(name for group in DTYPE_GROUPS.values() for name in group), "bool")
#: Relative and absolute. Other dtypes must be equal.
_TOLERANCES = {
    "float16": (2e-3, 2e-3),
    "bfloat16": (2e-2, 2e-2),
    "float32": (1e-5, 1e-6),
    "float64": (1e-12, 1e-12),
    "complex64": (1e-5, 1e-6),
    "complex128": (1e-12, 1e-12),
}


@dataclass(frozen=True, eq=False)
class Backend:
    """Somewhere to run tests. Register one under the entry-point group `oarlock.backends`.

    Attributes:
        find_devices: Returns its JAX devices, or raises RuntimeError to say why there are none.
        dtypes: The names of the dtypes that it supports.
        marks: Pytest marks that each of its tests gets.
        options: Any settings for tests to read.
        tolerances: (relative, absolute) by dtype name, where it needs other than the usual ones.
    """

    name: str
    find_devices: Callable[[], Sequence[Any]]
    _: KW_ONLY
    dtypes: Sequence[str] = _ALL_DTYPES
    marks: Sequence[Any] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    tolerances: Mapping[str, tuple[float, float]] = field(default_factory=dict)

    @property
    def devices(self) -> list[Any]:
        if not (devices := list(self.find_devices())):
            raise RuntimeError("it found no devices")
        return devices

    @property
    def device(self) -> Any:
        """The first device, which is JAX's default during the test."""
        return self.devices[0]

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`, compiled unless this is a test's eager run."""
        import jax

        return jax.jit(function)(*args)

    def assert_close(self, actual: Any, expected: Any, dtype: Any = None) -> None:
        """Compare two pytrees' shapes and values, as closely as `dtype` (or `actual`'s) allows."""
        __tracebackhide__ = True
        import jax
        import numpy as np

        tree: Any  # jaxlib does not publish its type
        leaves, tree = jax.tree.flatten_with_path(actual)
        for (path, leaf), other in zip(leaves, tree.flatten_up_to(expected), strict=True):
            a, b = np.asarray(leaf), np.asarray(other)
            where = f"actual{jax.tree_util.keystr(path)} on {self.name}"
            if a.shape != b.shape:
                raise AssertionError(f"{where} has shape {a.shape}, not {b.shape}.")
            name = np.dtype(a.dtype if dtype is None else dtype).name
            tolerance = self.tolerances.get(name, _TOLERANCES.get(name))
            if tolerance is None:
                np.testing.assert_array_equal(a, b, err_msg=where)
            else:
                wide = complex if np.iscomplexobj(a) or np.iscomplexobj(b) else float
                np.testing.assert_allclose(
                    a.astype(wide), b.astype(wide), *tolerance, err_msg=where
                )


def known_backends() -> dict[str, Backend]:
    narrow = [name for name in _ALL_DTYPES if name not in WIDE_DTYPES]
    built_in = [
        Backend("cpu", lambda: _platform_devices("cpu")[:1]),
        Backend(VIRTUAL_CPU, _virtual_devices),
        Backend("gpu", functools.partial(_platform_devices, "gpu")),
        Backend("tpu", functools.partial(_platform_devices, "tpu"), dtypes=narrow),
    ]
    backends = {backend.name: backend for backend in built_in}
    for entry in sorted(metadata.entry_points(group="oarlock.backends"), key=lambda e: e.name):
        backend = entry.load()
        if not isinstance(backend, Backend):
            raise TypeError(f"The entry point {entry.value} must be an oarlock.testing.Backend.")
        if backends.setdefault(backend.name, backend) is not backend:
            raise ValueError(f"{entry.value} registers the backend {backend.name!r} a second time.")
    return backends


def request_virtual_devices() -> None:
    """Split the CPU, unless the user has chosen a count or JAX has already started."""
    import jax

    chosen = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not chosen and jax.config.values["jax_num_cpu_devices"] < 0:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", VIRTUAL_DEVICES)


def _platform_devices(platform: str) -> Sequence[Any]:
    import jax

    try:
        return jax.local_devices(backend=platform)
    except RuntimeError as error:
        # A driver that fails is worth quoting. JAX's other messages vary and add nothing.
        cause = f" ({error})" if "failed to initialize" in str(error) else ""
        raise RuntimeError(f"JAX finds no {platform.upper()}{cause}") from None


def _virtual_devices() -> Sequence[Any]:
    devices = _platform_devices("cpu")
    if len(devices) < 2:
        raise RuntimeError(
            f"JAX started with one CPU device; set JAX_NUM_CPU_DEVICES={VIRTUAL_DEVICES}"
        )
    return devices
