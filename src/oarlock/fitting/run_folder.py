"""The folder of a run: what `oarlock train` adds to a trainer's folder, and where its model is.

docs/guides/training.md lists the files. A run may hold two more folders of the same kind, each with
a model: `FINAL` and `PREVIOUS`. Its outcome says which of the three it stands for.
"""

import dataclasses
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, TypeAlias, TypeVar

import pydantic
import tomli_w

from oarlock._base import notices, remote
from oarlock._base.checks import difference
from oarlock._base.options import option
from oarlock._base.sealed import sealed, unsealed
from oarlock._base.types import HostArray, JsonObject
from oarlock.data.sources import Source
from oarlock.embedding.stored import decayed_weights, stored_name
from oarlock.fitting import _version_2
from oarlock.fitting._digests import digests
from oarlock.fitting._evidence import Evidence
from oarlock.fitting._history import History
from oarlock.fitting.config import Config, format_version_of, resolved
from oarlock.models.ranking.model import ReadyModel
from oarlock.models.schema import Schema, schema_from_json, schema_to_json
from oarlock.runtime.messages import first_of
from oarlock.storage.checkpoints import Checkpoint
from oarlock.storage.exports import Rows
from oarlock.training.folder import LOCK, Folder

Subfolder: TypeAlias = Literal["final", "previous", "encoded"]

#: Has the best model after it has learned from the held-out rows too.
FINAL: Subfolder = "final"
#: Has a copy of the model that a retrain started from.
PREVIOUS: Subfolder = "previous"
#: Has the encoded rows, until the run ends.
ENCODED: Subfolder = "encoded"

#: Has a recommender's settings and the digests of its files, and marks the folder as one's.
RECOMMENDER = "recommender.json"
_CONFIG = "config.toml"
_SCHEMA = "schema.json"
_INPUTS = "inputs.json"
_EVIDENCE = "evidence.npz"
_OUTCOME = "outcome.json"
#: Matches the name that a file has while it is being written.
_PARTIAL_FILE = re.compile(r"\.\d+\.")

_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a run has ended.

    Attributes:
        part: The subfolder with the kept model. None stands for the run's own best checkpoint.
        result: What `oarlock train --json` prints.
        history: How the models that led to this one did on later rows.
    """

    part: Subfolder | None
    result: JsonObject
    history: History = dataclasses.field(default_factory=list)


def describe_files(sources: Sequence[Source], earlier: Sequence[JsonObject]) -> list[JsonObject]:
    """Returns what a run recognises its data by. All processes call this together.

    Args:
        sources: The files to describe.
        earlier: The stored descriptions that these are to be compared with. Those of format version
            2 have only a SHA-256 of the whole file, which these then get too.
    """
    needs_sha256 = any("digest" not in file for file in earlier)
    described = []
    for source, digest in zip(sources, digests(sources), strict=True):
        description: JsonObject = {"name": Path(source.name).name, "digest": digest}
        if needs_sha256:
            description["sha256"] = source.digest_of_version_2()
        partition = {name: x for name, x in source.partition.items() if name in source.columns}
        described.append(description | {"partition": partition} if partition else description)
    return described


def is_same_data(earlier: JsonObject, now: JsonObject) -> bool:
    """Compares two results of `describe_files`. A file that was named alone has no partition."""
    key = digest_key(earlier)
    partitions = earlier.get("partition"), now.get("partition")
    return earlier[key] == now[key] and (None in partitions or partitions[0] == partitions[1])


def digest_key(earlier: JsonObject) -> str:
    """Returns the key by which the stored description of a file is compared."""
    return "digest" if "digest" in earlier else "sha256"


def has_model_description(location: remote.Location) -> bool:
    """Returns whether a folder has the settings and the schema of a run."""
    return remote.names(location) >= {_CONFIG, _SCHEMA}


class RunFolder(Folder):
    """A run, on a disk or in an object store. Reading a damaged part raises a ValueError."""

    def has_run(self) -> bool:
        return self.names() >= {_CONFIG, _INPUTS}

    def has_config(self) -> bool:
        return _CONFIG in self.names()

    def is_finished(self) -> bool:
        """Returns whether the run has an outcome, which one of format version 2 never has."""
        return _OUTCOME in self.names()

    def is_version_2(self) -> bool:
        return format_version_of(self._config_path()) == 2

    def subfolder(self, name: Subfolder) -> "RunFolder":
        return RunFolder(remote.join(self.location, name))

    # Writing

    def check_unused(self) -> None:
        """Refuses a folder that holds anything but what a start had written when it was cut off."""
        names = self.names()
        complete = {name for name in names if not _PARTIAL_FILE.match(name)}
        is_cut_off = LOCK in names and complete <= {LOCK, _SCHEMA, _INPUTS, _EVIDENCE, PREVIOUS}
        if self.path.is_file() or (names and not is_cut_off):
            raise ValueError(
                f"{self.location} already exists and is not an empty folder. "
                f"Choose another {option('out')}, or remove it yourself."
            )

    def begin(self, inputs: JsonObject) -> None:
        """Starts a new run. The folder counts as one only after `describe_model` too."""
        self.check_unused()
        self._remove_previous()
        self.write(_INPUTS, json.dumps(inputs).encode())

    def describe_model(self, config: Config, schema: Schema, evidence: Evidence) -> None:
        """Writes what gives the folder's checkpoints their meaning."""
        self.write(_SCHEMA, sealed(schema_to_json(schema)))
        self.write(_EVIDENCE, evidence.to_bytes())
        self.write(_CONFIG, tomli_w.dumps(config.model_dump(exclude_none=True)).encode())

    def copy_model(self, step: int, target: "RunFolder") -> None:
        """Copies one checkpoint with its description, in whichever format they have."""
        remote.copy_folder(self.checkpoints.at(step), target.checkpoints.at(step))
        for name in sorted(self.names() & {_SCHEMA, _EVIDENCE, _CONFIG}):
            target.write(name, self.read(name))

    def finish(self, outcome: Outcome) -> None:
        """Writes the outcome, and removes the previous model unless that is the kept one."""
        self.write(_OUTCOME, json.dumps(dataclasses.asdict(outcome)).encode())
        if outcome.part != PREVIOUS:
            self._remove_previous()

    def _remove_previous(self) -> None:
        if PREVIOUS in self.names():
            remote.remove(self.subfolder(PREVIOUS).location)

    # Resuming

    def check_same_inputs(self, inputs: JsonObject) -> None:
        """Refuses to resume with other settings or other data than its `inputs` have."""
        saved = self.inputs()
        problem = self._changed_setting(saved["asked"], inputs["asked"])
        for role in "training", "validation", "side":
            if problem is None:
                problem = self._changed_data(role, saved.get(role, []), inputs[role])
        if problem is not None:
            raise ValueError(
                f"{problem}. Choose another {option('out')}. To update its model with new rows, "
                f"also add {option('init_from', str(self.location))}."
            )

    def _changed_setting(self, asked_before: JsonObject, asked_now: JsonObject) -> str | None:
        stored = self.config().model_dump()
        # Spelling out what was worked out the first time is no change, nor is leaving it out.
        wanted = {
            name: stored[name] if value in (None, asked_before.get(name)) else value
            for name, value in asked_now.items()
        }
        wanted["format_version"] = stored["format_version"]
        wanted["split"] = _version_2.as_stored_split(wanted["split"], stored["split"])
        inferred_uses = {
            name: use
            for name, use in stored["columns"].items()
            if name not in asked_before["columns"]
        }
        wanted["columns"] = inferred_uses | wanted["columns"]
        change = difference(stored, wanted)
        return None if change is None else f"{self.location} was trained with {change}"

    def _changed_data(
        self, role: str, before: Sequence[JsonObject], now: Sequence[JsonObject]
    ) -> str | None:
        if len(before) != len(now):
            return f"{self.location} had {len(before)} {role} files, not {len(now)}"
        for old, new in zip(before, now, strict=True):
            if not is_same_data(old, new):
                return (
                    f"{new['name']} is not the {role} data that {self.location} had as "
                    f"{old['name']}: its contents differ"
                )
        return None

    # Reading

    def config(self) -> Config:
        return Config.load(self._config_path())

    def schema(self) -> Schema:
        version = format_version_of(self._config_path())

        def parse(data: bytes) -> Schema:
            # Version 2 had no checksum.
            return schema_from_json(unsealed(json.loads(data), version > 2), version)

        return self._parse(_SCHEMA, parse)

    def inputs(self) -> JsonObject:
        """Returns the settings as asked, the files by role, and what else was known at first."""
        return self._parse(_INPUTS, json.loads)

    def outcome(self) -> Outcome:
        return self._parse(_OUTCOME, pydantic.TypeAdapter(Outcome).validate_json)

    def evidence(self) -> Evidence:
        """Returns the evidence behind the folder's own checkpoints."""
        if not self.is_version_2():
            return self._parse(_EVIDENCE, Evidence.from_bytes)
        schema = self.schema()
        config = self.config()
        layout = config.architecture().layout(schema)
        batch_size = resolved(config.batch_size)
        return self.read_best(
            lambda best: _version_2.estimate_evidence(schema, layout, batch_size, best)
        )

    def kept(self) -> "RunFolder":
        """Returns the folder whose best checkpoint is the model that the run stands for."""
        names = first_of(lambda: sorted(self.names()))
        if _OUTCOME not in names:
            if PREVIOUS not in names:
                return self
            notices.warn(f"{self.location} has not finished, so its previous model is used.")
            return self.subfolder(PREVIOUS)
        part = self.outcome().part
        if part is None:
            return self
        if not self.subfolder(part).has_config():
            raise self._damaged(f"its folder {part} is missing")
        return self.subfolder(part)

    def learned_files(self) -> list[JsonObject]:
        """Returns the files behind the model that the run stands for, through all its retrains."""
        inputs = self.inputs()
        earlier = inputs.get("learned_before", [])
        # The copy of the previous model is there for just as long as the run stands for it.
        if PREVIOUS in self.names():
            return earlier
        skipped = set(inputs.get("skipped", []))
        return earlier + [file for n, file in enumerate(inputs["training"]) if n not in skipped]

    def model(self) -> ReadyModel:
        """Returns the model that the run stands for."""
        return self.kept().best_model()

    def best_model(self) -> ReadyModel:
        """Returns the model in the folder's own best checkpoint, without the optimizers' state."""
        architecture = self.config().architecture()
        schema = self.schema()
        layout = architecture.layout(schema)
        is_stacked = self.is_version_2()
        names = layout.stack_shapes if is_stacked else layout.table_shapes
        prefixes = "params/", *(stored_name(table, "") for table in names)

        def read(checkpoint: Checkpoint) -> dict[str, HostArray]:
            return checkpoint.read(name for name in checkpoint.arrays if name.startswith(prefixes))

        arrays = self.read_best(read)
        params = {name: array for name, array in arrays.items() if name.startswith("params/")}
        tables = {table: decayed_weights(table, arrays.get) for table in names}
        del arrays
        try:
            stacks = tables if is_stacked else layout.stacked(tables)
            rows = {stack: Rows(values) for stack, values in stacks.items()}
            return ReadyModel.from_weights(schema, architecture, rows, params)
        except ValueError as error:
            raise self._damaged(str(error)) from None

    def read_best(self, read: Callable[[Checkpoint], _T]) -> _T:
        """Reads the best checkpoint. If it is lost, another stands in, and the user is told."""
        return self.checkpoints.load("best", read, notices.inform)

    def best_step(self) -> int:
        """Returns the step that `read_best` reads, without telling the user anything again."""
        return self.checkpoints.load("best", lambda best: int(Path(best.path).name), lambda _: None)

    def _config_path(self) -> remote.Location:
        if not self.has_config():
            raise ValueError(f"{self.location} is no run folder: it has no {_CONFIG}.")
        return remote.join(self.location, _CONFIG)

    def _parse(self, name: str, parse: Callable[[bytes], _T]) -> _T:
        try:
            return parse(self.read(name))
        except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
            raise self._damaged(f"{name} is missing, cut off or changed") from None

    def _damaged(self, cause: str) -> ValueError:
        return ValueError(f"{self.location} is damaged: {cause}. Restore it or train again.")
