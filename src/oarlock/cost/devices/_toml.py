"""Reads a user's description of a device: a TOML file whose keys are the fields of `Hardware`."""

import dataclasses
import tomllib
from collections.abc import Collection
from pathlib import Path

from oarlock._base.checks import check_format_version, suggest
from oarlock.cost._hardware import Hardware

_FORMAT_VERSION = 1


def read_hardware(path: Path) -> Hardware:
    """The device that a file describes. Unless the file names it, it is named after the file."""
    try:
        settings = tomllib.loads(path.read_text("utf-8-sig"))
        settings.setdefault("name", path.stem)
        check_format_version("It", settings.pop("version", _FORMAT_VERSION), _FORMAT_VERSION)
        _check_keys(settings)
        return Hardware(**settings)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None


def _check_keys(keys: Collection[str]) -> None:
    fields = dataclasses.fields(Hardware)
    known = [field.name for field in fields]
    for key in keys:
        if key not in known:
            raise ValueError(f"There is no setting {key!r}. {suggest(key, known)}")
    required = [
        field.name
        for field in fields
        if field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
    ]
    missing = [name for name in required if name not in keys]
    if missing:
        raise ValueError(f"These required settings are missing: {', '.join(missing)}.")
