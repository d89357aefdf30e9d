"""What commit 8d8b5dd spends on the same stage as `ours.py`. Run it with that commit's Python."""

import json
import resource
import sys
import time

import jax
from oarlock.training.ranking._config import Config
from oarlock.training.ranking._fit import expected
from oarlock.training.ranking._job import planned
from oarlock.training.ranking._run import describe_inputs

from oarlock.data.sources import opened


def ignore(note: str) -> None:
    pass


jax.devices()
config = Config(label="c0")
start, cpu_start = time.perf_counter(), time.process_time()
with opened(sys.argv[1], expected(config), ignore) as files:
    describe_inputs(config, files, [])
    with planned(files, [], config, ignore):
        figures = {
            "seconds": time.perf_counter() - start,
            "CPU seconds": time.process_time() - cpu_start,
            "peak MiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        }
        print(json.dumps(figures))
