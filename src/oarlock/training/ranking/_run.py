"""What `oarlock train` adds to a trainer's folder: its settings, its schema, and its inputs."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pydantic
import tomli_w

from oarlock._checks import difference
from oarlock._files import replacing
from oarlock.data._schema import SCHEMA, Schema
from oarlock.embedding._stored import settled_weights, stored_name
from oarlock.serving._format import Rows
from oarlock.serving._ready import TABLE, ReadyModel
from oarlock.training._folder import LOCK, Folder
from oarlock.training.checkpoints import Checkpoint
from oarlock.training.ranking._config import Config

_CONFIG, _SCHEMA, _INPUTS = "config.toml", "schema.json", "inputs.json"
_ELSEWHERE = "To go on from its model, add --init-from {0} and choose another --out."


def describe_inputs(
    asked: Config, data: Sequence[Path], validation: Sequence[Path]
) -> dict[str, Any]:
    def describe(path: Path) -> dict[str, str]:
        with path.open("rb") as file:
            return {"name": path.name, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}

    files = {"training": list(map(describe, data)), "validation": list(map(describe, validation))}
    return {"asked": asked.model_dump()} | files


class RunFolder(Folder):
    def has_run(self) -> bool:
        return (self.path / _CONFIG).is_file() and (self.path / _INPUTS).is_file()

    def check_unused(self) -> None:
        """It may hold what `create` had written when it was cut off."""
        names = {path.name for path in self.path.iterdir()} if self.path.is_dir() else set()
        whole = {name for name in names if not re.match(r"\.\d+\.", name)}
        is_ours = LOCK in names and whole <= {LOCK, _SCHEMA, _INPUTS}
        if self.path.is_file() or (names and not is_ours):
            raise ValueError(
                f"{self.path} already exists and is not an empty folder. "
                "Choose another --out, or remove it yourself."
            )

    def create(self, config: Config, schema: Schema, inputs: dict[str, Any]) -> None:
        self.check_unused()
        for name, contents in (
            (_INPUTS, json.dumps(inputs).encode()),
            (_SCHEMA, SCHEMA.dump_json(schema)),
            (_CONFIG, tomli_w.dumps(config.model_dump(exclude_none=True)).encode()),
        ):
            with replacing(self.path / name) as partial:
                partial.write_bytes(contents)

    def check_same(self, inputs: dict[str, Any]) -> None:
        """Refuse to resume with other settings or other data."""
        saved, way_out = self._read(_INPUTS, json.loads), _ELSEWHERE.format(self.path)
        # Spelling out what was worked out the first time is no change.
        resolved, before = self.config().model_dump(), saved["asked"]
        now = {k: resolved[k] if v == before.get(k) else v for k, v in inputs["asked"].items()}
        inferred = {k: v for k, v in resolved["columns"].items() if k not in before["columns"]}
        if change := difference(resolved, now | {"columns": inferred | now["columns"]}):
            raise ValueError(f"{self.path} was trained with {change}. {way_out}")
        for role in ("training", "validation"):
            if len(saved[role]) != len(inputs[role]):
                raise ValueError(
                    f"{self.path} had {len(saved[role])} {role} files, not {len(inputs[role])}. "
                    + way_out
                )
            for old, new in zip(saved[role], inputs[role], strict=True):
                if old["sha256"] != new["sha256"]:
                    raise ValueError(
                        f"{new['name']} is not the {role} data that {self.path} had as "
                        f"{old['name']}: its contents differ. {way_out}"
                    )

    def config(self) -> Config:
        if not (self.path / _CONFIG).is_file():
            raise ValueError(f"{self.path} is no run folder: it has no {_CONFIG}.")
        return Config.load(self.path / _CONFIG)

    def schema(self) -> Schema:
        return self._read(_SCHEMA, SCHEMA.validate_json)

    def model(self, note: Callable[[str], None]) -> ReadyModel:
        """From the best checkpoint, without the optimizers' state."""
        config, schema = self.config(), self.schema()

        def read(checkpoint: Checkpoint) -> dict[str, Any]:
            wanted = "params/", stored_name(TABLE, "")
            return checkpoint.read(name for name in checkpoint.arrays if name.startswith(wanted))

        arrays = self.checkpoints.load("best", read, note)
        params = {name: array for name, array in arrays.items() if name.startswith("params/")}
        table = Rows(settled_weights(TABLE, arrays.get))
        try:
            return ReadyModel.build(schema, config.dim, config.hidden, table, params)
        except ValueError as error:
            raise self._damaged(str(error)) from None

    def _read(self, name: str, parse: Callable[[bytes], Any]) -> Any:
        try:
            return parse((self.path / name).read_bytes())
        except (FileNotFoundError, ValueError, pydantic.ValidationError):
            raise self._damaged(f"{name} is missing, cut off or changed") from None

    def _damaged(self, cause: str) -> ValueError:
        return ValueError(f"{self.path} is damaged: {cause}. Restore it or train again.")
