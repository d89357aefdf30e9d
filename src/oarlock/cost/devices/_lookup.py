"""Turns whatever a user gives as the hardware into a `Hardware`."""

import os
import re
from pathlib import Path

from oarlock.cost._hardware import Hardware
from oarlock.cost.devices._catalogue import CATALOGUE
from oarlock.cost.devices._toml import read_hardware


def hardware(name: str | os.PathLike[str]) -> Hardware:
    """Returns the hardware that has this name, or that this TOML file describes.

    Args:
        name: One of "tpu-v4", "tpu-v5e", "tpu-v5p", "tpu-v6e", "a100", "h100" and "h200", in any
            case and with or without "tpu-". Or the path of a TOML file with the arguments of
            `Hardware`. Or "local" for the device that JAX uses here, whose first use times small
            functions for about 10 seconds and saves the rates in the user's cache folder.

    Returns:
        The description of one device.

    Raises:
        ValueError: If no hardware has the name, or the file's settings are wrong.
        OSError: If the file cannot be read.

    Example:
        >>> import oarlock as ol
        >>> chip = ol.cost.hardware("v5e")
        >>> chip.name, chip.memory_bytes / 1e9, chip.flops_per_s / 1e12
        ('tpu-v5e', 16.0, 197.0)
    """
    return resolve(name)


def resolve(hardware: Hardware | str | os.PathLike[str]) -> Hardware:
    """Looks up a name or reads a file, as `hardware` does. A `Hardware` is returned as it is."""
    if isinstance(hardware, Hardware):
        return hardware
    if not isinstance(hardware, str | os.PathLike):
        raise TypeError(f"hardware must be a name, a TOML file or a Hardware, got {hardware!r}.")
    name = os.fspath(hardware)
    if name == "local":
        # This imports JAX, which a reader of profiles does not otherwise need.
        from oarlock.cost.devices._local import local_hardware

        return local_hardware()
    short_name = re.sub(r"^tpu[-_ ]?", "", name.lower())
    for entry in (short_name, f"tpu-{short_name}"):
        if entry in CATALOGUE:
            return CATALOGUE[entry]
    if name.endswith(".toml") or os.path.isfile(name):
        return read_hardware(Path(name))
    raise ValueError(
        f"There is no hardware named {name!r}. Use one of {', '.join(CATALOGUE)} or local, or "
        "describe your own in a .toml file."
    )
