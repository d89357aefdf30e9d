"""What each process of a job spends on reading and encoding a file of Criteo's form.

python -m oarlock launch --processes N benchmarks/reading/ours.py FILE

Each process prints a line of JSON. The time is for everything before the model is built.
"""

import collections
import json
import resource
import sys
import time

import jax

from oarlock._base import notices
from oarlock.data.sources import open_sources
from oarlock.data.sources._parsing import Parser
from oarlock.fitting import _digests
from oarlock.fitting._preparation import prepare_job, read_hints
from oarlock.fitting.config import Config
from oarlock.fitting.run_folder import describe_files

sizes = collections.defaultdict(list)


def count_bytes(owner, name, size_of) -> None:
    function = getattr(owner, name)

    def counting(*arguments):
        sizes[name].append(size_of(*arguments))
        return function(*arguments)

    setattr(owner, name, counting)


if __name__ == "__main__":
    count_bytes(Parser, "_parse", lambda parser, rows, *_: len(rows))
    count_bytes(_digests, "_hash_block", lambda *_: _digests._BLOCK_BYTES)
    jax.devices()
    config = Config(label="c0")
    start, cpu_start = time.perf_counter(), time.process_time()
    with (
        notices.shown_by(lambda line: None),
        open_sources(sys.argv[1], read_hints(config)) as files,
    ):
        describe_files(files, [])
        with prepare_job(files, [], config) as job:
            seconds, cpu = time.perf_counter() - start, time.process_time() - cpu_start
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            values = [x for feature in job.first.schema.categorical for x in feature.values]
            # Each value is a Python string in a list, and also lies in an Arrow array.
            vocabularies = sum(sys.getsizeof(x) + 16 + len(x or "") for x in values) / 2**20
            figures = {
                "seconds": seconds,
                "CPU seconds": cpu,
                "peak MiB": peak,
                "MiB of vocabularies": vocabularies,
                "% parsed": 100 * sum(sizes["_parse"]) / files[0].size,
                "% hashed": 100 * sum(sizes["_hash_block"]) / files[0].size,
                "checksum": job.first.examples.file.checksum(),
            }
            print(json.dumps(figures))
