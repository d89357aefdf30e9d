"""Keeps a job's encoded rows in its run's folder, so that a resumed run need not encode them again.

The copy only saves time. If it is absent, incomplete or damaged, the run reads its files as it did
the first time, which gives the same rows.
"""

import contextlib
import dataclasses
import json
import shutil
from collections.abc import Iterator

from oarlock._base import remote
from oarlock._base.sealed import sealed, unsealed
from oarlock._base.types import JsonObject
from oarlock.data.scratch import ScratchFile
from oarlock.fitting.ingest import ColumnDecision, Examples
from oarlock.fitting.job import Job, Stage
from oarlock.fitting.run_folder import ENCODED, RunFolder
from oarlock.runtime.messages import gather

_ROWS = "rows.bin"
#: It is written last, and has the checksum of the rows.
_INDEX = "job.json"
#: Raise it whenever the records or the index change, so that an older copy is passed over.
_LAYOUT = 1
#: The copy takes at most this share of the free space, which the checkpoints need more.
_MAX_SHARE_OF_ROOM = 0.25


def save(job: Job, run: RunFolder) -> None:
    """Copies the job into a folder on a disk, if there is room. One process calls this."""
    if remote.is_remote(run.location):
        return
    remove(run)
    file = job.first.examples.file
    if file.size > _MAX_SHARE_OF_ROOM * shutil.disk_usage(run.path).free:
        return
    folder = run.subfolder(ENCODED)
    try:
        folder.path.mkdir()
        index: JsonObject = {
            "layout": _LAYOUT,
            "checksum": file.copy_to(folder.path / _ROWS),
            "first": _describe(job.first),
            "final": None if job.final is None else _describe(job.final),
            "decisions": [dataclasses.asdict(decision) for decision in job.decisions],
            "held_out": job.held_out,
            "constant": job.constant,
            "has_suspect_labels": job.has_suspect_labels,
        }
        # The run's own folder describes the first stage, and the final one only once it starts.
        if job.final is not None:
            assert job.final.evidence is not None
            folder.describe_model(job.final.config, job.final.schema, job.final.evidence)
        folder.write(_INDEX, sealed(index))
    except OSError:
        remove(run)


@contextlib.contextmanager
def opened(run: RunFolder) -> Iterator[Job | None]:
    """Yields the saved job, or None unless every process has it. All call this together."""
    with contextlib.ExitStack() as stack:
        job = None
        if not remote.is_remote(run.location):
            with contextlib.suppress(OSError, ValueError):
                job = _load(run, stack)
        yield job if all(gather(job is not None)) else None


def remove(run: RunFolder) -> None:
    if not remote.is_remote(run.location):
        shutil.rmtree(run.path / ENCODED, ignore_errors=True)


def _describe(stage: Stage) -> JsonObject:
    return {"examples": stage.examples.to_json(), "is_update": stage.is_update}


def _load(run: RunFolder, stack: contextlib.ExitStack) -> Job | None:
    folder = run.subfolder(ENCODED)
    index = unsealed(json.loads(folder.read(_INDEX)), is_required=True)
    file = stack.enter_context(contextlib.closing(ScratchFile(folder.path / _ROWS)))
    if index["layout"] != _LAYOUT or file.checksum() != index["checksum"]:
        return None

    def stage(described_in: RunFolder, stored: JsonObject) -> Stage:
        schema = described_in.schema()
        examples = Examples.from_json(stored["examples"], schema, file)
        config = described_in.config()
        return Stage(config, schema, examples, described_in.evidence(), stored["is_update"])

    return Job(
        stage(run, index["first"]),
        None if index["final"] is None else stage(folder, index["final"]),
        [ColumnDecision(**decision) for decision in index["decisions"]],
        index["held_out"],
        index["constant"],
        index["has_suspect_labels"],
    )
