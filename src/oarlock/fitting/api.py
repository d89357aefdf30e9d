"""`oarlock.fit`: the command's training, from Python."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from oarlock._base.checks import tell
from oarlock.data._examples import rows_of
from oarlock.fitting import _fit
from oarlock.fitting._config import Config
from oarlock.fitting._run import RunFolder
from oarlock.models.ranking._ready import ReadyModel
from oarlock.serving import _scoring
from oarlock.training import Hook


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Model(ReadyModel):
    """A trained model. Where it takes rows, it also takes the names of files."""

    #: What `oarlock train --json` prints: the figures on held-out rows, and any warnings.
    validation: dict[str, Any]

    def evaluate(
        self, data: Any, *, weight: str | None = None, group_by: str | None = None
    ) -> dict[str, Any]:
        """What `oarlock evaluate --json` prints."""
        return _scoring.evaluate(self, data, weight, group_by, tell)

    def export(self, out: str | os.PathLike[str], *, int8: bool = False) -> None:
        """For `oarlock.serving.load`, and for the commands."""
        self._export(out, int8)

    def _outputs_for(self, rows: Any) -> NDArray[Any]:
        names = rows if isinstance(rows, list | tuple) and rows else [rows]
        if not all(isinstance(name, str | os.PathLike) for name in names):
            return super()._outputs_for(rows)
        with _scoring.opened_for(self, names, tell) as sources:
            chunks = (chunk for *_, chunk in rows_of(sources, self.schema.columns))
            return np.concatenate([own for _, own in _scoring.scored(self, chunks, tell)])


def fit(
    data: Any,
    label: str | None = None,
    *,
    validation: Any = None,
    out: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | None = None,
    ignore: Sequence[str] = (),
    **settings: Any,
) -> Model:
    """Train a model that predicts the column `label`, as `oarlock train` does.

    Args:
        data, validation: A pandas, Polars or Arrow table, a dict of columns, or the names of
            files, folders or patterns. Without `validation`, some of the rows are held out.
        out: A run folder to keep, or to resume.
        config: A TOML file of settings.
        ignore: Columns to leave out.
        settings: Any of the config file's keys, such as `model="dcnv2"` or `weight="cost"`.
    """
    asked = Config.of(config, ignore, validation is not None, label=label, **settings)
    if out is None and jax.process_count() > 1:
        raise ValueError("With several processes, give `out` a folder that all of them reach.")
    mesh = jax.sharding.Mesh(jax.devices()[: None if jax.process_count() > 1 else 1], "devices")
    with contextlib.ExitStack() as stack:
        folder = out or stack.enter_context(tempfile.TemporaryDirectory(prefix="oarlock-"))
        best = _fit.fit(data, validation, folder, asked, mesh, "10m", _Quiet())
        model = RunFolder(folder).model(tell)
    return Model(**vars(model), validation=best)


class _Quiet:
    def note(self, text: str) -> None:
        tell(text)

    def started(self, job: Any, trainer: Any) -> list[Hook]:
        return []

    def started_final(self, stage: Any, trainer: Any) -> list[Hook]:
        return []
