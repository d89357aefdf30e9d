"""Breaks training at 50 seeded moments, and compares each end with an unbroken run's, bit for bit.

python -m benchmarks.faults
"""

import collections
import itertools
import tempfile
from pathlib import Path

from tests.cli import faults

ROUNDS = 50

if __name__ == "__main__":
    same = collections.Counter()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        expected = {count: faults.unbroken(folder / f"unbroken-{count}", count) for count in (1, 2)}
        for seed, kind in zip(range(ROUNDS), itertools.cycle(faults.KINDS)):
            is_same = faults.broken(folder / str(seed), kind, seed) == expected[faults.KINDS[kind]]
            same[kind] += is_same
            print(f"{seed:2} {kind}: {'the same' if is_same else 'DIFFERENT'}", flush=True)
    print(f"{same.total()} of {ROUNDS} ended with the same bits: {dict(same)}")
    raise SystemExit(same.total() < ROUNDS)
