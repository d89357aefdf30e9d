"""The run folder: what training writes, and what scoring reads back."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic
import safetensors
import safetensors.numpy
import tomli_w
from numpy.typing import NDArray

from oarlock.data._files import replacing
from oarlock.data._schema import Schema
from oarlock.training._config import Config
from oarlock.training._ranker import Parameters, Ranker

_SCHEMA = pydantic.TypeAdapter(Schema)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._config = path / "config.toml"
        self._schema = path / "schema.json"
        self._weights = path / "model.safetensors"
        self._metrics = path / "metrics.jsonl"

    def check_unused(self) -> None:
        if self.path.exists() and (not self.path.is_dir() or any(self.path.iterdir())):
            raise ValueError(
                f"{self.path} already exists and is not an empty folder. "
                "Choose another --out, or remove it yourself."
            )

    def create(self, config: Config, schema: Schema) -> None:
        self.check_unused()
        self.path.mkdir(parents=True, exist_ok=True)
        # Exclusive, so that of two runs started together only one gets the folder.
        with self._config.open("xb") as file:
            tomli_w.dump(config.model_dump(), file)
        self._schema.write_bytes(_SCHEMA.dump_json(schema))

    def log(self, record: Mapping[str, float]) -> None:
        with self._metrics.open("a") as file:
            print(json.dumps(record), file=file)

    def save_model(self, arrays: dict[str, NDArray[Any]]) -> None:
        with replacing(self._weights) as partial:
            partial.write_bytes(safetensors.numpy.save(arrays))

    def load_model(self) -> tuple[Schema, Ranker, Parameters]:
        if not self._config.is_file():
            raise ValueError(f"{self.path} is no run folder: it has no {self._config.name}.")
        config = Config.load(self._config)
        if not self._weights.is_file():
            raise ValueError(f"{self.path} has no model: its training has not finished an epoch.")
        try:
            schema = _SCHEMA.validate_json(self._schema.read_bytes())
            ranker = Ranker(schema, config, trainable=False)
            return schema, ranker, ranker.from_arrays(safetensors.numpy.load_file(self._weights))
        except pydantic.ValidationError:
            cause = f"{self._schema.name} is not a schema"
        except (ValueError, safetensors.SafetensorError) as error:
            cause = str(error)
        raise ValueError(f"{self.path} is damaged: {cause}. Restore it or train again.")
