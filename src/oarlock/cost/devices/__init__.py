"""Devices as data: the catalogue, users' TOML files, and the calibration of the local one.

Only calibration needs JAX, and it is imported when "local" is first asked for.
"""

from oarlock.cost._checks import check_amount
from oarlock.cost._hardware import Hardware, matrix_rate, per_device
from oarlock.cost.devices._catalogue import CATALOGUE, for_device, nominal
from oarlock.cost.devices._lookup import hardware, resolve

__all__ = [
    "CATALOGUE",
    "Hardware",
    "check_amount",
    "for_device",
    "hardware",
    "matrix_rate",
    "nominal",
    "per_device",
    "resolve",
]
