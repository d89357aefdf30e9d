"""The speed and memory of `ol.Reader`, on files of Criteo's shape.

python -m benchmarks.reader FOLDER [ROWS...]    # keeps the files that it writes there
"""

import time
from pathlib import Path

import oarlock as ol
from benchmarks.criteo import measure_each, peak_mb

COLUMNS = {f"c{i}": bool if i == 0 else float if i < 14 else str for i in range(40)}


def measure(path: Path) -> dict[str, float]:
    before, start = peak_mb(), time.perf_counter()
    reader = ol.Reader(path, COLUMNS, 4096, shuffle=True)
    read = time.perf_counter()
    assert sum(map(len, reader(0))) == reader.rows
    served = time.perf_counter()
    reader(1)[reader.rows // 4096 // 2]
    return {
        "rows/s parsed and partitioned": reader.rows / (read - start),
        "rows/s in an epoch": reader.rows / (served - read),
        "ms to a batch in the middle of an epoch": 1000 * (time.perf_counter() - served),
        "MB more at the peak": peak_mb() - before,
    }


if __name__ == "__main__":
    measure_each(measure)
