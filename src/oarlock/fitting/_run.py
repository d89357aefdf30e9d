"""What `oarlock train` adds to a trainer's folder, and where in it the kept model is."""

import dataclasses
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import pydantic
import tomli_w

from oarlock._base import remote
from oarlock._base.checks import difference
from oarlock._base.remote import join
from oarlock._base.sealed import sealed, unsealed
from oarlock.data.sources import Source
from oarlock.embedding.stored import settled_weights, stored_name
from oarlock.fitting._config import FORMAT_VERSION, Config, version_of
from oarlock.fitting._evidence import Evidence
from oarlock.fitting._history import History
from oarlock.fitting._ranker import design_of
from oarlock.models.ranking._ready import ReadyModel
from oarlock.models.schema._schema import SCHEMA, Schema, stored_schema
from oarlock.runtime.messages import first_of
from oarlock.storage.checkpoints import Checkpoint
from oarlock.storage.exports import Rows
from oarlock.training.folder import LOCK, Folder

Note = Callable[[str], None]
Part = Literal["final", "previous"]

#: The folders within a run that have a model: the best one after it has learned from the held-out
#: rows, and a copy of the one that a retrain started from.
FINAL: Part = "final"
PREVIOUS: Part = "previous"
_CONFIG, _SCHEMA, _INPUTS = "config.toml", "schema.json", "inputs.json"
_EVIDENCE, _OUTCOME = "evidence.npz", "outcome.json"
_ELSEWHERE = "To go on from its model, add --init-from {0} and choose another --out."


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a run has ended."""

    #: The folder with the kept model. None stands for the run's own best checkpoint.
    part: Part | None
    #: What `oarlock train --json` prints.
    result: dict[str, Any]
    history: History = dataclasses.field(default_factory=list)


def describe_inputs(
    asked: Config, data: Sequence[Source], validation: Sequence[Source]
) -> dict[str, Any]:
    def describe(source: Source) -> dict[str, str]:
        return {"name": Path(source.name).name, "sha256": source.digest()}

    files = {"training": list(map(describe, data)), "validation": list(map(describe, validation))}
    return {"asked": asked.model_dump()} | files


class RunFolder(Folder):
    def has_run(self) -> bool:
        return self.names() >= {_CONFIG, _INPUTS}

    def has_config(self) -> bool:
        return _CONFIG in self.names()

    def is_finished(self) -> bool:
        """A run of format version 1 or 2 does not say so."""
        return _OUTCOME in self.names()

    def part(self, name: Part) -> "RunFolder":
        return RunFolder(join(self.location, name))

    def check_unused(self) -> None:
        """It may hold what a start had written when it was cut off."""
        names = self.names()
        whole = {name for name in names if not re.match(r"\.\d+\.", name)}
        is_ours = LOCK in names and whole <= {LOCK, _SCHEMA, _INPUTS, _EVIDENCE, PREVIOUS}
        if self.path.is_file() or (names and not is_ours):
            raise ValueError(
                f"{self.location} already exists and is not an empty folder. "
                "Choose another --out, or remove it yourself."
            )

    def begin(self, inputs: dict[str, Any]) -> None:
        """The folder counts as a run once it has also been described."""
        self.check_unused()
        if PREVIOUS in self.names():
            remote.remove(self.part(PREVIOUS).location)
        self.write(_INPUTS, json.dumps(inputs).encode())

    def describe(self, config: Config, schema: Schema, evidence: Evidence) -> None:
        """Writes what gives the folder's checkpoints their meaning."""
        self.write(_SCHEMA, sealed(SCHEMA.dump_python(schema, mode="json")))
        self.write(_EVIDENCE, evidence.to_bytes())
        settings = config.model_dump(exclude_none=True)
        self.write(_CONFIG, tomli_w.dumps(settings).encode())

    def copy_model(self, step: int, target: "RunFolder") -> None:
        """Copies one checkpoint with its description, in whichever format they have."""
        remote.copy_folder(self.checkpoints.at(step), target.checkpoints.at(step))
        for name in sorted(self.names() & {_SCHEMA, _EVIDENCE, _CONFIG}):
            target.write(name, self.read(name))

    def finish(self, outcome: Outcome) -> None:
        self.write(_OUTCOME, json.dumps(dataclasses.asdict(outcome)).encode())
        if outcome.part != PREVIOUS and PREVIOUS in self.names():
            remote.remove(self.part(PREVIOUS).location)

    def check_same(self, inputs: dict[str, Any]) -> None:
        """Refuse to resume with other settings or other data."""
        saved, way_out = self.inputs(), _ELSEWHERE.format(self.location)
        # Spelling out what was worked out the first time is no change, nor is leaving it out.
        resolved, before = self.config().model_dump(), saved["asked"]
        now = {
            k: resolved[k] if v in (None, before.get(k)) else v for k, v in inputs["asked"].items()
        }
        now["format_version"] = resolved["format_version"]
        if resolved["split"] is None and now["split"] == "random":
            # Format version 2 has no name for its default.
            now["split"] = None
        inferred = {k: v for k, v in resolved["columns"].items() if k not in before["columns"]}
        if change := difference(resolved, now | {"columns": inferred | now["columns"]}):
            raise ValueError(f"{self.location} was trained with {change}. {way_out}")
        for role in ("training", "validation"):
            if len(saved[role]) != len(inputs[role]):
                raise ValueError(
                    f"{self.location} had {len(saved[role])} {role} files, not "
                    f"{len(inputs[role])}. {way_out}"
                )
            for old, new in zip(saved[role], inputs[role], strict=True):
                if old["sha256"] != new["sha256"]:
                    raise ValueError(
                        f"{new['name']} is not the {role} data that {self.location} had as "
                        f"{old['name']}: its contents differ. {way_out}"
                    )

    def config(self) -> Config:
        return Config.load(self._config_path())

    def version(self) -> int:
        return version_of(self._config_path())

    def schema(self) -> Schema:
        version = self.version()

        def parse(data: bytes) -> Schema:
            return stored_schema(unsealed(json.loads(data), version >= FORMAT_VERSION), version)

        return self._parsed(_SCHEMA, parse)

    def inputs(self) -> dict[str, Any]:
        return self._parsed(_INPUTS, json.loads)

    def outcome(self) -> Outcome:
        return self._parsed(_OUTCOME, pydantic.TypeAdapter(Outcome).validate_json)

    def evidence(self, note: Note) -> Evidence:
        """Of the rows behind the folder's own checkpoints."""
        if self.version() == FORMAT_VERSION:
            return self._parsed(_EVIDENCE, Evidence.from_bytes)
        schema, batch_size = self.schema(), self.config().batch_size or 1
        return self.checkpoints.load(
            "best", lambda checkpoint: Evidence.estimated(schema, batch_size, checkpoint), note
        )

    def kept(self, note: Note) -> "RunFolder":
        """The folder whose best checkpoint is the model that the run stands for."""
        names = first_of(lambda: sorted(self.names()))
        if _OUTCOME not in names:
            if PREVIOUS not in names:
                return self
            note(f"Warning: {self.location} has not finished, so its previous model is used.")
            return self.part(PREVIOUS)
        part = self.outcome().part
        if part is not None and not self.part(part).has_config():
            raise self._damaged(f"its folder {part} is missing")
        return self if part is None else self.part(part)

    def model(self, note: Note) -> ReadyModel:
        return self.kept(note).best_model(note)

    def best_step(self) -> int:
        def step_of(checkpoint: Checkpoint) -> int:
            return int(Path(checkpoint.path).name)

        return self.checkpoints.load("best", step_of, lambda text: None)

    def best_model(self, note: Note) -> ReadyModel:
        """From the folder's own best checkpoint, without the optimizers' state."""
        design, schema = design_of(self.config()), self.schema()
        wanted = "params/", *(stored_name(name, "") for name in design.tables(schema))

        def read(checkpoint: Checkpoint) -> dict[str, Any]:
            return checkpoint.read(name for name in checkpoint.arrays if name.startswith(wanted))

        arrays = self.checkpoints.load("best", read, note)
        params = {name: array for name, array in arrays.items() if name.startswith("params/")}
        tables = {name: Rows(settled_weights(name, arrays.get)) for name in design.tables(schema)}
        try:
            return ReadyModel.build(schema, design, tables, params)
        except ValueError as error:
            raise self._damaged(str(error)) from None

    def _config_path(self) -> remote.Location:
        if not self.has_config():
            raise ValueError(f"{self.location} is no run folder: it has no {_CONFIG}.")
        return join(self.location, _CONFIG)

    def _parsed(self, name: str, parse: Callable[[bytes], Any]) -> Any:
        try:
            return parse(self.read(name))
        except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
            raise self._damaged(f"{name} is missing, cut off or changed") from None

    def _damaged(self, cause: str) -> ValueError:
        return ValueError(f"{self.location} is damaged: {cause}. Restore it or train again.")
