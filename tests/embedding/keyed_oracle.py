"""A keyed table as Python dictionaries, written from the rules in docs/guides/keys.md."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

MASK = 2**32 - 1


def _mix(x):
    x = (x ^ x >> 16) * 0x85EBCA6B & MASK
    x = (x ^ x >> 13) * 0xC2B2AE35 & MASK
    return x ^ x >> 16


def bucket_of(key, buckets):
    return _mix(key & MASK ^ _mix((key >> 32) + 0x9E3779B9 & MASK)) % buckets


@dataclass
class Row:
    """With a zero initializer and SGD at rate 1, a weight is minus the sum of its gradients."""

    slot: int
    count: int
    seen_at: int
    weight: float = 0.0


@dataclass
class Bucket:
    rows: dict[int, Row] = field(default_factory=dict)
    #: By key, its count and how many had joined the list before it.
    waiting: dict[int, tuple[int, int]] = field(default_factory=dict)
    joined: int = 0
    pressure: int = 0


class Dictionary:
    def __init__(self, capacity, min_count):
        self.capacity, self.min_count = capacity, min_count
        self.buckets = [Bucket() for _ in range(-(-capacity // 128))]
        self.shared, self.step, self.halvings = 0.0, 0, 0
        self.counts = Counter(sightings=0, misses=0, admissions=0, evictions=0, overflows=0)

    def rows(self):
        return {key: row for bucket in self.buckets for key, row in bucket.rows.items()}

    def lookup(self, keys):
        rows = self.rows()
        return [rows[key].weight if key in rows else self.shared for key in keys]

    def key_counts(self):
        return {"keys": len(self.rows()), **self.counts}

    def update(self, keys, grads):
        before = self.rows()
        by_bucket = defaultdict(Counter)
        for key in keys:
            by_bucket[bucket_of(key, len(self.buckets))][key] += 1
        for number, seen in by_bucket.items():
            width = len(range(number, self.capacity, len(self.buckets)))
            self._update_bucket(self.buckets[number], width, seen)
        after = self.rows()
        for key, grad in zip(keys, grads, strict=True):
            self.counts.update(sightings=1, misses=int(key not in before))
            if key not in before:
                self.shared -= grad
            if key in after:
                after[key].weight -= grad
        self.step += 1

    def _update_bucket(self, bucket, width, seen):
        rows, counts = bucket.rows, {}
        for key, sightings in seen.items():
            if key in rows:
                rows[key].count = min(rows[key].count + sightings, 4095)
                rows[key].seen_at = self.step
            else:
                counts[key] = min(bucket.waiting.get(key, (0, 0))[0] + sightings, 4095)
        new = []
        for key in sorted(counts, key=lambda key: (-counts[key], key)):
            slot = None
            if counts[key] >= self.min_count:
                slot = (
                    len(rows) if len(rows) < width else self._evict(bucket, counts[key], seen[key])
                )
            if slot is not None:
                rows[key] = Row(slot, counts[key], self.step)
                bucket.waiting.pop(key, None)
                self.counts["admissions"] += 1
            elif key in bucket.waiting:
                bucket.waiting[key] = (counts[key], bucket.waiting[key][1])
            else:
                new.append(key)
        for key in new[:128]:
            bucket.waiting[key] = (counts[key], bucket.joined)
            bucket.joined += 1
        bucket.waiting = {k: v for k, v in bucket.waiting.items() if v[1] >= bucket.joined - 128}
        if bucket.pressure >= 4 * width:
            bucket.pressure = 0
            self.halvings += 1
            for row in rows.values():
                row.count = max(row.count // 2, min(row.count, 2))

    def _evict(self, bucket, count, sightings):
        self.counts["overflows"] += sightings
        bucket.pressure += count if count > 1 else 0
        idle = [
            (r.count, r.seen_at, r.slot, k) for k, r in bucket.rows.items() if r.seen_at < self.step
        ]
        if not idle or min(idle)[0] > count:
            return None
        self.counts["evictions"] += 1
        return bucket.rows.pop(min(idle)[-1]).slot
