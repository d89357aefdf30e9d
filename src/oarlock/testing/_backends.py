"""The backends that tests can run on: the built-in ones, and those that other packages register.

Pytest loads this module in every project that has Oarlock installed. So JAX and NumPy are imported
only inside the functions that need them.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from importlib import metadata
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import jax
    import pytest
    from numpy.typing import DTypeLike

    from oarlock._base.types import PyTree

_Result = TypeVar("_Result")

#: The backend that splits the CPU into several virtual devices.
VIRTUAL_CPU = "cpu_multi"
NUM_VIRTUAL_DEVICES = 8

#: The names that the `dtypes` mark takes for several dtypes at once.
DTYPE_GROUPS = {
    "floating": ("float16", "bfloat16", "float32", "float64"),
    "integer": ("int8", "uint8", "int32", "int64"),
    "complex": ("complex64", "complex128"),
}
#: These need JAX's 64-bit mode.
X64_DTYPES = ("float64", "int64", "uint64", "complex128")

_ALL_DTYPES = (*(name for group in DTYPE_GROUPS.values() for name in group), "bool")
#: The relative and the absolute tolerance of each dtype. Any other dtype is compared exactly.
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
    """A set of devices to run tests on. The `backend` fixture gives a test one of these.

    To add your own, register an instance under the entry-point group `oarlock.backends`.

    Attributes:
        name: Its name in test ids, in marks and for `--backend`.
        find_devices: Returns its JAX devices, or raises a RuntimeError that says why there are
            none. Its tests are then skipped with that reason.
        dtypes: The names of the dtypes that it supports.
        marks: Pytest marks that each of its tests gets.
        options: Any settings for tests to read.
        tolerances: The relative and the absolute tolerance by dtype name, for the dtypes in which
            it needs other than the usual ones.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from oarlock.testing import Backend
        >>> rough = Backend("rough", lambda: jax.devices("cpu"), tolerances={"float32": (0.01, 0)})
        >>> root = rough.run(jnp.sqrt, jnp.float32(2))
        >>> rough.assert_close(root, 1.41)
        >>> rough.assert_close(root, [1.41])
        Traceback (most recent call last):
        AssertionError: actual on rough has shape (), not (1,).
    """

    name: str
    find_devices: Callable[[], Sequence[jax.Device]]
    _: KW_ONLY
    dtypes: Sequence[str] = _ALL_DTYPES
    marks: Sequence[pytest.MarkDecorator] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    tolerances: Mapping[str, tuple[float, float]] = field(default_factory=dict)

    @property
    def devices(self) -> list[jax.Device]:
        """Its devices. Reading this raises a RuntimeError if there are none."""
        devices = list(self.find_devices())
        if not devices:
            raise RuntimeError("it found no devices")
        return devices

    @property
    def device(self) -> jax.Device:
        """Its first device, which is JAX's default during the test."""
        return self.devices[0]

    def run(self, function: Callable[..., _Result], *args: PyTree) -> _Result:
        """Calls a function under `jax.jit`, which in a test's "eager" run compiles nothing.

        Args:
            function: Anything that `jax.jit` takes.
            *args: Its arguments.

        Returns:
            `function(*args)`.
        """
        import jax

        return jax.jit(function)(*args)

    def assert_close(
        self, actual: PyTree, expected: PyTree, dtype: DTypeLike | None = None
    ) -> None:
        """Asserts that two pytrees have the same shapes, and values as close as a dtype allows.

        Args:
            actual: A pytree of arrays.
            expected: A pytree of that structure. In place of an array it may have nested lists.
            dtype: The dtype whose tolerances apply. With None, each array of `actual` has those of
                its own dtype. Integers and booleans must be equal.

        Raises:
            AssertionError: If a shape or a value differs. The message names the leaf.
        """
        __tracebackhide__ = True
        import jax
        import numpy as np

        structure: Any  # jaxlib does not publish this type.
        leaves, structure = jax.tree.flatten_with_path(actual)
        for (path, leaf), other in zip(leaves, structure.flatten_up_to(expected), strict=True):
            got = np.asarray(leaf)
            wanted = np.asarray(other)
            where = f"actual{jax.tree_util.keystr(path)} on {self.name}"
            if got.shape != wanted.shape:
                raise AssertionError(f"{where} has shape {got.shape}, not {wanted.shape}.")
            name = np.dtype(got.dtype if dtype is None else dtype).name
            tolerances = self.tolerances.get(name, _TOLERANCES.get(name))
            if tolerances is None:
                np.testing.assert_array_equal(got, wanted, err_msg=where)
                continue
            # In double precision, so that the comparison does no rounding of its own.
            double = complex if np.iscomplexobj(got) or np.iscomplexobj(wanted) else float
            rtol, atol = tolerances
            np.testing.assert_allclose(
                got.astype(double), wanted.astype(double), rtol, atol, err_msg=where
            )


def known_backends() -> dict[str, Backend]:
    """Returns the built-in backends and then the registered ones, by name.

    Raises:
        TypeError: If an entry point is not a `Backend`.
        ValueError: If two backends have the same name.
    """
    tpu_dtypes = [name for name in _ALL_DTYPES if name not in X64_DTYPES]
    built_in = [
        Backend("cpu", lambda: _platform_devices("cpu")[:1]),
        Backend(VIRTUAL_CPU, _virtual_devices),
        Backend("gpu", functools.partial(_platform_devices, "gpu")),
        Backend("tpu", functools.partial(_platform_devices, "tpu"), dtypes=tpu_dtypes),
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
    """Splits the CPU into virtual devices, unless the user chose a count or JAX has started."""
    import jax

    is_set_by_flag = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    is_set_by_config = jax.config.values["jax_num_cpu_devices"] >= 0
    if not (is_set_by_flag or is_set_by_config):
        # JAX refuses once it has started. The tests that need the devices then skip, and say why.
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", NUM_VIRTUAL_DEVICES)


def _platform_devices(platform: str) -> Sequence[jax.Device]:
    import jax

    try:
        return jax.local_devices(backend=platform)
    except RuntimeError as error:
        # A driver that fails is worth quoting. JAX's other messages vary and add nothing.
        cause = f" ({error})" if "failed to initialize" in str(error) else ""
        raise RuntimeError(f"JAX finds no {platform.upper()}{cause}") from None


def _virtual_devices() -> Sequence[jax.Device]:
    devices = _platform_devices("cpu")
    if len(devices) < 2:
        raise RuntimeError(
            f"JAX started with one CPU device; set JAX_NUM_CPU_DEVICES={NUM_VIRTUAL_DEVICES}"
        )
    return devices
