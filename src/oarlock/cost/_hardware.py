"""The description of a device, and the rates that follow from it.

`devices` finds a `Hardware` by its name, in a file or by calibration, and offers these names to
other packages. They are defined here, below the estimator, because calibration runs the estimator.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from oarlock._base.checks import check_choice, check_integer, suggest
from oarlock.cost._checks import check_amount
from oarlock.cost._resources import RESOURCES

#: How many times slower than float32 products other arithmetic is, if a device does not say.
#: Assumed.
_MATRIX_TO_VECTOR_RATIO = 16
#: A bound on every rate, size and time, which is only there to refuse nonsense.
_LARGEST_FIGURE = 1e24


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """One device, and the links between several.

    A rate that is None follows from the others. `oarlock.cost.hardware` returns the common devices.

    Args:
        name: What reports call it.
        platform: "cpu", "gpu" or "tpu": whose compiler and table kernels to expect.
        flops_per_s: The peak rate of dense matrix products of 16-bit floats.
        memory_bytes: The memory of one device.
        memory_bytes_per_s: The bandwidth of that memory.
        float32_flops_per_s: The peak rate of float32 products at JAX's default precision. By
            default it is `flops_per_s`.
        vector_flops_per_s: The peak rate of all other arithmetic. By default it is a sixteenth of
            that of float32 products.
        link_bytes_per_s: What one device can send to the others of its group. A cost for several
            devices needs it.
        devices_per_group: How many devices those links join, or None for any number.
        network_bytes_per_s: What one device can send to other groups. By default it is
            `link_bytes_per_s`.
        torus_axes: 2 or 3 if the links join neighbours in a torus, or 0 for a switch.
        is_shared: Whether several devices divide these figures between them, as virtual CPUs do.
        link_latency_s: The fixed cost of a collective. The default is assumed.
        op_overhead_s: The fixed cost of a kernel. The default is assumed.
        row_access_s: The cost of a gathered or scattered row, beyond that of its bytes.
        cache_bytes: Arrays up to this size are spared `row_access_s`. The default is assumed.
        unit_seconds: Calibrated prices by resource, which take the place of the rates.

    Raises:
        TypeError: If a figure is not a number.
        ValueError: If a figure is out of range, or the platform or a resource is unknown.

    Example:
        >>> import oarlock as ol
        >>> card = ol.cost.Hardware(
        ...     name="my-gpu", flops_per_s=362e12, memory_bytes=48e9, memory_bytes_per_s=864e9
        ... )
        >>> card.platform, card.memory_bytes
        ('gpu', 48000000000)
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
        prefix = f"Hardware {self.name!r}:"
        check_choice(f"{prefix} platform", self.platform, ("cpu", "gpu", "tpu"))
        check_choice(f"{prefix} is_shared", self.is_shared, (False, True))
        check_integer(f"{prefix} torus_axes", self.torus_axes, 0, 3)
        self._check_prices(prefix)
        if self.devices_per_group is not None:
            check_integer(f"{prefix} devices_per_group", self.devices_per_group, 1)
        self._check_figures(prefix)
        # It is often written as a float, such as 48e9.
        object.__setattr__(self, "memory_bytes", int(self.memory_bytes))

    def _check_prices(self, prefix: str) -> None:
        if not isinstance(self.unit_seconds, Mapping):
            raise TypeError(f"{prefix} unit_seconds must be a table of numbers.")
        for resource, price in self.unit_seconds.items():
            if resource not in RESOURCES:
                raise ValueError(
                    f"{prefix} there is no resource {resource!r}. {suggest(resource, RESOURCES)}"
                )
            check_amount(f"{prefix} the price of {resource!r}", price, 1)

    def _check_figures(self, prefix: str) -> None:
        """Checks each field whose name ends in a unit. Rates and sizes may not be 0; times may."""
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is None and field.default is None:
                continue
            if field.name.endswith(("_per_s", "_bytes")):
                check_amount(f"{prefix} {field.name}", value, _LARGEST_FIGURE, least=1)
            elif field.name.endswith("_s"):
                check_amount(f"{prefix} {field.name}", value, _LARGEST_FIGURE)


def matrix_rate(hardware: Hardware, dtype: str) -> float:
    """The peak FLOP/s of matrix products of `dtype`, which is NumPy's name for it or HLO's."""
    float32_rate = hardware.float32_flops_per_s
    if float32_rate is None:
        float32_rate = hardware.flops_per_s
    if dtype.endswith(("64", "128")):
        # Such wide types are assumed to run on the vector units, at half of their rate.
        return min(float32_rate, vector_rate(hardware)) / 2
    return float32_rate if dtype.endswith("32") else hardware.flops_per_s


def vector_rate(hardware: Hardware) -> float:
    """The peak FLOP/s of all arithmetic other than matrix products."""
    if hardware.vector_flops_per_s is not None:
        return hardware.vector_flops_per_s
    return matrix_rate(hardware, "float32") / _MATRIX_TO_VECTOR_RATIO


def per_device(hardware: Hardware, devices: int) -> Hardware:
    """What each of several devices has: all of `hardware`, or an equal part if it is shared."""
    if not hardware.is_shared or devices == 1:
        return hardware

    def part(figure: float) -> float:
        return max(figure / devices, 1)

    def optional_part(figure: float | None) -> float | None:
        return None if figure is None else part(figure)

    return dataclasses.replace(
        hardware,
        is_shared=False,
        flops_per_s=part(hardware.flops_per_s),
        memory_bytes=int(part(hardware.memory_bytes)),
        memory_bytes_per_s=part(hardware.memory_bytes_per_s),
        float32_flops_per_s=optional_part(hardware.float32_flops_per_s),
        vector_flops_per_s=optional_part(hardware.vector_flops_per_s),
        link_bytes_per_s=optional_part(hardware.link_bytes_per_s),
        network_bytes_per_s=optional_part(hardware.network_bytes_per_s),
        link_latency_s=hardware.link_latency_s * devices,
        unit_seconds={name: price * devices for name, price in hardware.unit_seconds.items()},
    )
