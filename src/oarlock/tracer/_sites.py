"""Sites, the places in a program where a NaN or an infinity can begin, and stamps for them.

A site in a loop or a shard_map runs many times. A *stamp* identifies one of those runs in a single
integer, so that it fits in a shadow array, and so that the smaller of two stamps is the earlier:

    stamp = (ticks * number of sites + site number) * number of shards + shard

Here `ticks` is the interpreter's clock, which advances with each loop iteration.
"""

import math
from typing import Literal, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from oarlock.tracer._analysis import Analysis
from oarlock.tracer._graph import Value
from oarlock.tracer._interpreter import Activation

#: A stamp takes the low 30 bits of a uint32.
STAMP_BITS = np.uint32((1 << 30) - 1)
#: All stamps lie below this one. A run that is focused on one site gives it to all others.
ELSEWHERE = np.uint32(STAMP_BITS - 1)

#: Whether an operation made the bad value, or it came in with an argument, a table or a constant.
SiteKind: TypeAlias = Literal["made", "argument", "table", "constant"]


class Site(NamedTuple):
    """A value in which a NaN or an infinity can first appear, and how it would get there."""

    kind: SiteKind
    value: Value


class Sites:
    """Numbers all sites of a program, and encodes and decodes their stamps.

    Attributes:
        all: The sites in program order.
        numbers: Each site's position in `all`.
    """

    def __init__(self, analysis: Analysis) -> None:
        self.all = sorted(_find_sites(analysis), key=_program_order)
        self.numbers = {site: number for number, site in enumerate(self.all)}
        shard_counts = (math.prod(op.mesh_axes().values()) for op in analysis.graph.ops)
        self._num_shards = max(shard_counts, default=1)

    def encode(self, site: Site, activation: Activation) -> Array:
        """Returns the stamp of a site at the activation's time and on its shard."""
        ticks = activation.counters.ticks
        assert ticks is not None
        # A clock that would overflow stops instead, which loses the order but not the site.
        last_tick = int(ELSEWHERE) // (len(self.all) * self._num_shards) - 1
        time = jnp.minimum(ticks, last_tick) * len(self.all) + self.numbers[site]
        return (time * self._num_shards + activation.shard).astype(jnp.uint32)

    def decode(self, stamp: int) -> tuple[Site, int]:
        """Returns a stamp's site and its shard."""
        time, shard = divmod(stamp, self._num_shards)
        return self.all[time % len(self.all)], shard


def _find_sites(analysis: Analysis) -> list[Site]:
    graph = analysis.graph
    tables = analysis.tables
    sites = []
    for value in graph.arguments:
        if value.is_inexact and value not in tables:
            sites.append(Site("argument", value))
    for value in graph.values:
        is_float_constant = value.is_constant and value.is_inexact and value not in tables
        if is_float_constant and not np.isfinite(value.constant).all():
            sites.append(Site("constant", value))
    for op in graph.ops:
        reads_table = any(operand in tables for operand in op.inputs)
        for value in op.outputs:
            if reads_table and value.is_inexact and value not in tables:
                sites.append(Site("table", value))
            if value.is_inexact or value in tables:
                sites.append(Site("made", value))
    return sites


def _program_order(site: Site) -> int:
    producer = site.value.producer
    return -1 if producer is None else producer.index
