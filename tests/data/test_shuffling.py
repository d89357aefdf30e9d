import contextlib

import numpy as np

from oarlock.data import shuffling
from oarlock.data.record_store import RecordStore
from oarlock.data.scratch import ScratchFile
from oarlock.data.shuffling import Batches, Boundaries

ROWS = 5003


def epoch(rows_at_a_time, seed, size=100, positions=None):
    """The batches of the numbers up to ROWS, which come sorted."""
    with contextlib.closing(ScratchFile()) as file:
        store = RecordStore(file, ROWS, seed[0] if seed else None)
        for start in range(0, ROWS, rows_at_a_time):
            rows = np.arange(start, min(start + rows_at_a_time, ROWS))
            store.add({"row": rows, "none": np.zeros((len(rows), 0))}, np.ones(len(rows), bool))
        assert len(store.partition_sizes) == 10 and max(store.partition_sizes) < 600
        boundaries = Boundaries.even(ROWS, size)
        batches = Batches(store, boundaries, lambda records, _: records["row"].tolist(), seed)
        return [batches[i] for i in positions or range(len(batches))]


def test_partitions_mix_a_sorted_file_however_it_was_read(monkeypatch):
    monkeypatch.setattr(shuffling, "PARTITION_BYTES", 4096)
    batches = epoch(700, (1, 0))
    assert sorted(np.concatenate(batches)) == list(range(ROWS))
    assert set(map(len, batches)) == {98, 99}
    # A uniform draw of 98 has a mean within 4 of its deviations of the middle.
    assert max(abs(np.mean(batch) / ROWS - 0.5) for batch in batches) < 4 / (12 * 98) ** 0.5
    assert epoch(33, (1, 0)) == batches
    assert epoch(700, (1, 0), positions=[40, 7]) == [batches[40], batches[7]]
    assert epoch(700, (1, 1))[0] != batches[0] != epoch(700, (2, 0))[0]
    assert np.concatenate(epoch(700, (), size=2000)).tolist() == list(range(ROWS))
