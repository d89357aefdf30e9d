"""Devices as data. It needs no JAX."""

import dataclasses
import numbers
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oarlock._base.checks import check_choice, check_format_version, check_integer, suggest

_FILE_VERSION = 1
#: Every resource of `_rates`, as calibrated on two cores of an AMD EPYC (Zen 3) with AVX2.
_CPU_PRICES = {
    "matmul": 6e-12,
    "transposed_matmul": 6e-12,
    "convolution": 7e-12,
    "transposed_convolution": 1.5e-11,
    "vector": 1e-11,
    "transcendental": 2.5e-10,
    "reduction": 1e-10,
    "window": 5e-11,
    "search": 2.4e-9,
    "running": 7e-9,
    "shuffle": 1e-10,
    "transpose": 1e-9,
    "gather": 3e-10,
    "scatter": 1e-10,
    "taps": 1.5e-9,
    "matrices": 3e-7,
    "sort": 1.8e-8,
    "index": 1.2e-9,
    "row": 2e-8,
    "memory": 3e-11,
    "cached": 1.2e-11,
    "operands": 6e-11,
    "packed": 1.6e-10,
    "fresh": 3e-10,
    "kernel": 2e-7,
    "call": 2.5e-5,
    "wake": 1.5e-4,
}


def check_amount(what: str, value: object, most: float, least: float = 0) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be a number, got {value!r}.")
    if not least <= float(value) <= most:
        raise ValueError(f"{what} must be between {least} and {most:,}, got {value}.")


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """One device, and the links between several. A rate that is None follows from the others.

    Attributes:
        platform: "cpu", "gpu" or "tpu": whose compiler and table kernels to expect.
        flops_per_s: For dense matrix products of 16-bit floats.
        float32_flops_per_s: For those of float32, at JAX's default precision.
        vector_flops_per_s: For all other arithmetic.
        link_bytes_per_s: What one device can send to the others of its group.
        devices_per_group: How many devices those links join, or None for any number.
        network_bytes_per_s: What one device can send to other groups.
        torus_axes: 2 or 3 if the links join neighbours in a torus, or 0 for a switch.
        is_shared: Whether several devices divide these figures between them, as virtual CPUs do.
        link_latency_s: The fixed cost of a collective.
        op_overhead_s: The fixed cost of a kernel.
        row_access_s: The cost of a gathered or scattered row, beyond its bytes.
        cache_bytes: Arrays up to this size are spared that cost.
        unit_seconds: Calibrated prices by resource, which take the place of the rates.
    """

    name: str
    platform: str = "gpu"
    flops_per_s: float
    memory_bytes: int
    memory_bytes_per_s: float
    float32_flops_per_s: float | None = None
    vector_flops_per_s: float | None = None
    link_bytes_per_s: float | None = None
    devices_per_group: int | None = None
    network_bytes_per_s: float | None = None
    torus_axes: int = 0
    is_shared: bool = False
    link_latency_s: float = 1e-5
    op_overhead_s: float = 2e-6
    row_access_s: float = 0.0
    cache_bytes: int = 2**23
    unit_seconds: Mapping[str, float] = dataclasses.field(
        default_factory=dict, hash=False, repr=False
    )

    def __post_init__(self) -> None:
        what = f"Hardware {self.name!r}:"
        check_choice(f"{what} platform", self.platform, ("cpu", "gpu", "tpu"))
        check_choice(f"{what} is_shared", self.is_shared, (False, True))
        check_integer(f"{what} torus_axes", self.torus_axes, 0, 3)
        if not isinstance(self.unit_seconds, Mapping):
            raise TypeError(f"{what} unit_seconds must be a table of numbers.")
        for resource, price in self.unit_seconds.items():
            if resource not in _CPU_PRICES:
                raise ValueError(
                    f"{what} there is no resource {resource!r}. {suggest(resource, _CPU_PRICES)}"
                )
            check_amount(f"{what} the price of {resource!r}", price, 1)
        if self.devices_per_group is not None:
            check_integer(f"{what} devices_per_group", self.devices_per_group, 1)
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if not field.name.endswith(("_s", "_bytes")) or value is field.default is None:
                continue
            least = 1 if field.name.endswith(("_per_s", "_bytes")) else 0
            check_amount(f"{what} {field.name}", value, 1e24, least)
        object.__setattr__(self, "memory_bytes", int(self.memory_bytes))

    def _matrix_rate(self, dtype: str) -> float:
        return matrix_rate(self, dtype)

    @property
    def _vector_rate(self) -> float:
        return self.vector_flops_per_s or self._matrix_rate("float32") / 16


def matrix_rate(hardware: Hardware, dtype: str) -> float:
    """The peak FLOP/s of matrix products of `dtype`, which is NumPy's name for it or HLO's."""
    single = hardware.float32_flops_per_s or hardware.flops_per_s
    if dtype.endswith(("64", "128")):
        return min(single, hardware._vector_rate) / 2
    return single if dtype.endswith("32") else hardware.flops_per_s


def one_of(hardware: Hardware, devices: int) -> Hardware:
    """What each of several devices has."""
    if not hardware.is_shared or devices == 1:
        return hardware
    names = (field.name for field in dataclasses.fields(hardware))
    rates = {k: getattr(hardware, k) for k in names if k.endswith("_per_s") or k == "memory_bytes"}
    shares: dict[str, Any] = {k: rate and max(rate / devices, 1) for k, rate in rates.items()}
    return dataclasses.replace(
        hardware,
        is_shared=False,
        link_latency_s=hardware.link_latency_s * devices,
        unit_seconds={k: price * devices for k, price in hardware.unit_seconds.items()},
        **shares,
    )


def _tpu(name: str, tflops: float, gb: int, gb_per_s: float, link: float, axes: int) -> Hardware:
    return Hardware(
        name=name,
        platform="tpu",
        flops_per_s=tflops * 1e12,
        memory_bytes=gb * 10**9,
        memory_bytes_per_s=gb_per_s * 1e9,
        link_bytes_per_s=2 * axes * link * 1e9,
        torus_axes=axes,
        # Assumed, as are the defaults for latency and overhead.
        vector_flops_per_s=6e12,
        row_access_s=1e-8,
    )


def _gpu(
    name: str, tflops: float, vector_tflops: float, gb: int, gb_per_s: float, nvlink: float
) -> Hardware:
    return Hardware(
        name=name,
        flops_per_s=tflops * 1e12,
        # JAX multiplies float32 as TF32, at half the rate.
        float32_flops_per_s=tflops * 1e12 / 2,
        vector_flops_per_s=vector_tflops * 1e12,
        memory_bytes=gb * 10**9,
        memory_bytes_per_s=gb_per_s * 1e9,
        link_bytes_per_s=nvlink * 1e9 / 2,
        devices_per_group=8,
        # A port for each GPU, as in a DGX: 200 Gb/s with the A100, and 400 Gb/s since.
        network_bytes_per_s=25e9 if name == "a100" else 50e9,
        # Assumed.
        op_overhead_s=4e-6,
        row_access_s=1e-10,
    )


#: From Google Cloud's TPU pages and NVIDIA's datasheets of the SXM parts.
CATALOGUE = {
    chip.name: chip
    for chip in (
        _tpu("tpu-v4", 275, 32, 1200, 45, 3),
        _tpu("tpu-v5e", 197, 16, 819, 45, 2),
        _tpu("tpu-v5p", 459, 95, 2765, 90, 3),
        _tpu("tpu-v6e", 918, 32, 1638, 90, 2),
        _gpu("a100", 312, 19.5, 80, 2039, 600),
        _gpu("h100", 989, 67, 80, 3350, 900),
        _gpu("h200", 989, 67, 141, 4800, 900),
    )
}

_CPU = Hardware(
    name="cpu",
    platform="cpu",
    flops_per_s=150e9,
    vector_flops_per_s=30e9,
    memory_bytes=16 * 10**9,
    memory_bytes_per_s=40e9,
    link_bytes_per_s=10e9,
    link_latency_s=2e-5,
    is_shared=True,
    cache_bytes=2**24,
    unit_seconds=_CPU_PRICES,
)

#: Patterns for the names that JAX and profiles give.
_DEVICE_NAMES = {
    r"tpu ?v4(?! ?(lite|i))": "tpu-v4",
    r"tpu ?v5 ?(lite|e)": "tpu-v5e",
    r"tpu ?v5p?$": "tpu-v5p",
    r"tpu ?v6 ?(lite|e)": "tpu-v6e",
    r"\ba100\b(?!.*(pcie|40gb))": "a100",
    r"\bh100\b(?!.*(pcie|nvl))": "h100",
    r"\bh200\b(?!.*nvl)": "h200",
}


def for_device(name: str) -> Hardware | None:
    """The entry for a name such as "TPU v6 Lite" or "NVIDIA H100 80GB HBM3", if there is one."""
    name = name.strip().lower()
    return next((CATALOGUE[v] for k, v in _DEVICE_NAMES.items() if re.search(k, name)), None)


def nominal(platform: str, device_name: str, processes: int = 1) -> Hardware:
    """A device's entry, or else a typical one of its platform. It depends on no measurement."""
    if platform == "cpu" and processes > 1:
        # Gloo, over TCP.
        return dataclasses.replace(_CPU, link_latency_s=1e-3, link_bytes_per_s=2e9)
    typical = {"cpu": _CPU, "tpu": CATALOGUE["tpu-v5e"]}.get(platform, CATALOGUE["a100"])
    return for_device(device_name) or typical


def hardware(name: str | os.PathLike[str]) -> Hardware:
    """The hardware with this name, or that this TOML file describes."""
    return resolve(name)


def resolve(hardware: Hardware | str | os.PathLike[str]) -> Hardware:
    if isinstance(hardware, Hardware):
        return hardware
    if not isinstance(hardware, str | os.PathLike):
        raise TypeError(f"hardware must be a name, a TOML file or a Hardware, got {hardware!r}.")
    name = os.fspath(hardware)
    if name == "local":
        from oarlock.cost._local import local

        return local()
    short = re.sub(r"^tpu[-_ ]?", "", name.lower())
    if found := CATALOGUE.get(short) or CATALOGUE.get(f"tpu-{short}"):
        return found
    if name.endswith(".toml") or os.path.isfile(name):
        return _read(Path(name))
    raise ValueError(
        f"There is no hardware named {name!r}. Use one of {', '.join(CATALOGUE)} or local, or "
        "describe your own in a .toml file."
    )


def _read(path: Path) -> Hardware:
    fields = dataclasses.fields(Hardware)
    known = [field.name for field in fields]
    try:
        given: dict[str, Any] = {"name": path.stem}
        given |= tomllib.loads(path.read_text("utf-8-sig"))
        check_format_version("It", given.pop("version", _FILE_VERSION), _FILE_VERSION)
        if unknown := [key for key in given if key not in known]:
            raise ValueError(f"There is no setting {unknown[0]!r}. {suggest(unknown[0], known)}")
        required = [field.name for field in fields if field.default is field.default_factory]
        if missing := [key for key in required if key not in given]:
            raise ValueError(f"It must give {', '.join(missing)}.")
        return Hardware(**given)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None
