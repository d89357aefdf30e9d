"""Reports what training does to the keyed tables, and warns of one that is too small."""

from oarlock._base import notices
from oarlock._base.types import JsonObject
from oarlock.training._run import Run

#: A table is too small if more than this share of its sightings are of keys that find it full.
_MOST_OVERFLOWS = 0.1
#: That share is taken over at least so many sightings, or as many as the table has rows.
_FEWEST_SIGHTINGS = 1000


class KeyTraffic:
    """Follows the counters of a run's keyed tables during one call of `train`."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._logged = self._counts()
        #: By table, the counts at the start of the sightings that are judged next.
        self._judged = dict(self._logged)

    def figures(self) -> JsonObject:
        """Each table's keys, and its other counts since the last call, as "keys/TABLE/COUNT"."""
        figures: JsonObject = {}
        counts_by_table = self._counts()
        for table, counts in counts_by_table.items():
            since = _since(self._logged[table], counts) | {"keys": counts["keys"]}
            figures |= {f"keys/{table}/{name}": count for name, count in since.items()}
            if table in self._judged:
                self._judge(table, counts)
        self._logged = counts_by_table
        return figures

    def _judge(self, table: str, counts: dict[str, int]) -> None:
        assert self._run.feeder.embedding is not None
        rows = self._run.feeder.embedding.tables[table].rows
        since = _since(self._judged[table], counts)
        if since["sightings"] < max(rows, _FEWEST_SIGHTINGS):
            return
        self._judged[table] = counts
        share = since["overflows"] / since["sightings"]
        if share > _MOST_OVERFLOWS:
            del self._judged[table]
            notices.warn(
                f"Table {table!r} is too small for its traffic: {share:.0%} of its last "
                f"{since['sightings']:,} ids were of keys that found its {rows:,} rows full, and "
                f"{since['evictions']:,} keys were evicted. Give it more rows, with which the run "
                "can resume, or raise min_count if most new keys never come back."
            )

    def _counts(self) -> dict[str, dict[str, int]]:
        embedding = self._run.feeder.embedding
        if embedding is None:
            return {}
        keyed = [name for name, table in embedding.tables.items() if table.keys is not None]
        return {name: embedding.key_counts(self._run.state.tables, name) for name in keyed}


def _since(earlier: dict[str, int], now: dict[str, int]) -> dict[str, int]:
    return {name: count - earlier[name] for name, count in now.items()}
