"""Reads and encodes files that are cut into many pieces, in a job of any number of processes."""

import gzip
import hashlib
from unittest import mock

from oarlock._base import notices
from oarlock.data.sources import open_sources
from oarlock.data.sources._parsing import Parser
from oarlock.fitting._preparation import prepare_job, read_hints
from oarlock.fitting.config import Config
from oarlock.fitting.run_folder import describe_files
from oarlock.models.schema import schema_to_json
from tests.cli.clicks import dated_clicks

ROWS = 600


def write_files(folder):
    folder.mkdir()
    frame = dated_clicks(ROWS, range(10), users=range(60), items=range(20)).to_pandas()
    text = frame.to_csv(index=False)
    lines = text.splitlines(keepends=True)

    def write(name, changed_lines):
        (folder / name).write_text("".join(changed_lines.get(n, x) for n, x in enumerate(lines)))

    write("plain.csv", {100: ",,,\n", 500: ",,,\n"})
    write("long-row.csv", {500: "True,2024-01-01,u1,i1,more\n"})
    write("no-label.csv", {450: ",2024-01-01,u1,i1\n", 590: "True\n"})
    # Only the start shows that quotes are escaped, and the process with the end has to know.
    write("escapes.csv", {5: 'True,2024-01-01,"u\\"1",i1\n', 500: 'True,2024-01-01,"u\\\\",i1\n'})
    frame.assign(note="Bad\nlate, broken\nNever").to_csv(folder / "notes.csv", index=False)
    # Each of the cell's lines passes for a row, so the guess of where one starts is wrong.
    quoted_rows = 'True,2024-01-01,u1,"' + "".join(lines[1:200]) + '"\n'
    write("rows-in-a-cell.csv", {300: quoted_rows})
    (folder / "shards").mkdir()
    for start in range(0, ROWS, 100):
        shard = "".join([lines[0], *lines[1 + start : 101 + start]])
        (folder / f"shards/{start}.csv.gz").write_bytes(gzip.compress(shard.encode()))
    frame.to_parquet(folder / "groups.parquet", row_group_size=50)


def outcomes(folder):
    """By file, all that its job has or else its error; and how many rows this process parsed."""
    results, parsed = {}, {}
    parse = Parser._parse

    def counting(*arguments):
        table = parse(*arguments)
        parsed[path.name] = parsed.get(path.name, 0) + len(table)
        return table

    with (
        mock.patch("oarlock.fitting.ingest._reading._MIN_PIECE_BYTES", 1),
        mock.patch("oarlock.fitting._digests._BLOCK_BYTES", 1000),
        mock.patch("oarlock.data.sources._delimited._TRIAL_BYTES", 400),
        mock.patch.object(Parser, "_parse", counting),
    ):
        for path in sorted(folder.iterdir()):
            try:
                results[path.name] = _outcome(str(path))
            except ValueError as error:
                results[path.name] = str(error)
    return results, parsed


def _outcome(path):
    config = Config.of(None, label="clicked", crosses=False)
    said = []
    with (
        notices.shown_by(said.append),
        open_sources(path, read_hints(config)) as sources,
        prepare_job(sources, [], config) as job,
    ):
        stages = [
            [schema_to_json(x.schema), x.examples.to_json(), x.evidence.summary.rows]
            for x in (job.first, job.final)
        ]
        counts = [hashlib.sha256(x).hexdigest() for x in job.final.evidence.counts.values()]
        return stages, counts, job.first.examples.file.checksum(), describe_files(sources, []), said
