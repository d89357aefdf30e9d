"""Turns checked features into a batch on the devices, in a form that all processes agree on."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from oarlock.embedding._engine import Engine
from oarlock.embedding.prepare._flatten import Flat
from oarlock.embedding.prepare._ids import Ids
from oarlock.embedding.sharded import Grid
from oarlock.runtime.messages import gather
from oarlock.runtime.placing import from_local


def prepare(engines: Sequence[Engine], grid: Grid | None, flats: list[Flat], layout: str) -> Ids:
    def by_stack(flats: list[Flat]) -> list[list[Flat]]:
        return [[f for f in flats if f.feature.table.name in e.stack.first_rows] for e in engines]

    stacks = by_stack(flats)
    sizes = [e.entry_count(own) if own else 0 for e, own in zip(engines, stacks, strict=True)]
    processes = 1 if grid is None else grid.devices // grid.local_devices
    if processes > 1:
        flats, sizes = _agree(flats, sizes)
        stacks = by_stack(flats)
    entries = [
        engine.pack(own, size) if own else None
        for engine, own, size in zip(engines, stacks, sizes, strict=True)
    ]
    lengths = {f.name: f.sequence_lengths for f in flats if f.sequence_lengths is not None}
    counts = np.array([(f.invalid, f.truncated) for own in stacks for f in own], np.int32)
    members = tuple(
        tuple((f.name, (*(n * processes for n in f.shape[:1]), *f.shape[1:])) for f in own)
        for own in stacks
    )
    if grid is None:
        return jax.device_put(Ids(entries, lengths, counts, members, layout))
    # A batch's lengths divide as its bags do, unless output_shape has regrouped those.
    divide = processes > 1 or all(len(x) % grid.devices == 0 for x in lengths.values())
    lengths = from_local(lengths, grid.by_device if divide else grid.replicated)
    entries, counts = from_local(entries, grid.by_device), from_local(counts, grid.replicated)
    return Ids(entries, lengths, counts, members, layout)


def _agree(flats: list[Flat], sizes: list[int]) -> tuple[list[Flat], list[int]]:
    """Every process must run the same program, though its bags have other lengths."""
    said: list[dict[str, Any]] = gather(
        {
            "form": {f.name: [f.shape, f.lengths is not None] for f in flats},
            "sizes": sizes,
            "counts": [(f.invalid, f.truncated, f.weights is not None) for f in flats],
        }
    )
    for process, other in enumerate(said):
        for name in sorted({*other["form"], *said[0]["form"]}):
            if (theirs := other["form"].get(name)) != (first := said[0]["form"].get(name)):
                raise ValueError(
                    f"Feature {name!r} is {_describe(theirs)} in process {process}, but "
                    f"{_describe(first)} in process 0. Give every process a share of one shape, "
                    "padding with empty bags if need be."
                )
    agreed = []
    totals = np.sum([other["counts"] for other in said], 0)
    for flat, (invalid, truncated, weighted) in zip(flats, totals, strict=True):
        if weighted and flat.weights is None:
            flat = flat._replace(weights=np.ones(len(flat.values), np.float32))
        agreed.append(flat._replace(invalid=invalid, truncated=truncated))
    return agreed, np.max([other["sizes"] for other in said], 0).tolist()


def _describe(form: Any) -> str:
    return (
        "missing" if form is None else f"{'bags' if form[1] else 'ids'} of shape {tuple(form[0])}"
    )
