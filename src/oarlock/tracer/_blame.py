"""Finds the first cause of a bad result: one run names the site, and another looks at it."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from oarlock._compat.elements import UNMARKED
from oarlock.runtime.placing import to_host
from oarlock.tracer._causes import ELSEWHERE, STAMP, Causes, Event, Site, Sites
from oarlock.tracer._facts import Facts
from oarlock.tracer._first_bad import FirstBad, Operand
from oarlock.tracer._graph import Op, Value, users_of
from oarlock.tracer._interpreter import Outcome
from oarlock.tracer._records import Note
from oarlock.tracer._selection import primitive_of
from oarlock.tracer._watcher import Watcher


class Findings(NamedTuple):
    #: The least cause in each result.
    causes: Any
    events: dict[int, Note]


class Blame:
    def __init__(
        self, facts: Facts, taped: Collection[Op], results: Sequence[str], failures: dict[Op, str]
    ) -> None:
        self._facts, self._taped, self._results, self._failures = facts, taped, results, failures
        self._sites = Sites(facts)
        self._replay = jax.jit(self._traced_replay, static_argnums=0)

    def everywhere(self) -> Causes:
        """For a run that cannot be replayed, and so has to watch all sites."""
        return Causes(self._facts, self._sites, self._sites.all)

    def findings(self, causes: Causes, outcome: Outcome) -> Findings:
        least = map(causes.least, self._facts.graph.body.outputs, outcome.items)
        return Findings(jnp.array(list(least), jnp.uint32), outcome.records.events)

    def by_replay(self, arrays: Sequence[Any], tape: dict[int, Note]) -> FirstBad | None:
        def replay(site: Site | None, stamp: int = 0, from_nans: bool = False) -> Findings:
            return self._replay(site, arrays, tape, np.uint32(stamp), np.bool_(from_nans))

        return self.first_bad(replay(None), replay)

    def first_bad(
        self, findings: Findings, replay: Callable[..., Findings] | None = None
    ) -> FirstBad | None:
        causes = to_host(findings.causes)
        if (first := causes.min(initial=UNMARKED)) == UNMARKED:
            return None
        stamp = int(first & STAMP)
        site, shard = self._sites.read(stamp)
        findings = replay(site, stamp) if replay else findings
        fields = self._located(site, shard)
        if note := findings.events.get(self._sites.numbers[site]):
            position = to_host(findings.causes).min() & STAMP if replay else ELSEWHERE
            fields = _circumstances(site, note, stamp, shard, int(position)) | fields
        if replay and math.isinf(fields.get("value") or 0):
            fields["first_nan"] = self._first_nan(replay(None, from_nans=True))
        bad = (name for name, cause in zip(self._results, causes, strict=True) if cause != UNMARKED)
        return FirstBad(kind=site.kind, results=tuple(bad), **fields)

    def _traced_replay(
        self, site: Site | None, arrays: Any, tape: Any, stamp: Array, from_nans: Array
    ) -> Findings:
        watched, focus = ([site], stamp) if site else ([], None)
        causes = Causes(self._facts, self._sites, watched, focus, from_nans)
        watcher = Watcher(self._facts, checks_writes=True, causes=causes, taped=self._taped)
        outcome = watcher.watch(arrays, tape)
        self._failures.update(watcher.failures)
        return self.findings(causes, outcome)

    def _located(self, site: Site, shard: int) -> dict[str, Any]:
        fields: dict[str, Any] = {"input": site.value.name}
        if (op := _op_of(site)) is not None:
            frame = op.origin.frame
            fields |= {"file": frame.file, "line": frame.line, "scope": op.origin.scope}
            fields |= {"primitive": primitive_of(op), "backward": self._facts.is_backward(op)}
            if site.kind == "table":
                table = next(self._facts.tables[v] for v in op.inputs if v in self._facts.tables)
                fields["input"] = table.name
                fields["primitive"] = "lookup" if op.bodies else fields["primitive"]
        if site.value.maker and site.value.maker.mesh_axes():
            fields["shard"] = shard
        return fields

    def _first_nan(self, findings: Findings) -> str | None:
        first = to_host(findings.causes).min()
        op = None if first == UNMARKED else _op_of(self._sites.read(int(first & STAMP))[0])
        return None if op is None else f"{op.origin.frame.file}:{op.origin.frame.line}"


def _op_of(site: Site) -> Op | None:
    if site.kind in ("made", "table"):
        return site.value.maker
    op = next(iter(users_of(site.value)), site.value.maker)
    # A constant is cast and broadcast before the operation that the user wrote takes it.
    while op and op.primitive in ("convert_element_type", "broadcast_in_dim"):
        users = users_of(op.outputs[0])
        if not users or users[0].origin.frame != op.origin.frame:
            break
        op = users[0]
    return op


def _circumstances(site: Site, note: Note, stamp: int, shard: int, position: int) -> dict[str, Any]:
    shape = site.value.aval.shape

    def own(x: Array) -> Any:
        return to_host(x).reshape(-1, *x.shape[note.is_there.ndim :])[shard]

    event: Event = jax.tree.map(own, note.content)
    if not own(note.is_there) or event.stamp != stamp:
        return {}
    inputs = site.value.maker.inputs if site.value.maker else []
    pairs = zip(inputs, event.operands, strict=False)
    fields: dict[str, Any] = {
        "iterations": tuple(map(int, event.iterations)),
        "operands": tuple(_operand(value, *numbers) for value, numbers in pairs if numbers),
        "value": None if event.sample is None else float(event.sample),
    }
    if event.array is not None and position < ELSEWHERE:
        index = tuple(map(int, np.unravel_index(position, shape)))
        element = event.array[index]
        fields |= {"index": index, "value": float(abs(element) if element.imag else element.real)}
        if not note.is_there.ndim:
            fields["shard"] = _shard_of(note.content.array, index)
    return fields


def _shard_of(array: Array, index: tuple[int, ...]) -> int | None:
    """Where the compiler has put an element."""
    own = array.sharding.shard_shape(array.shape)
    if own == array.shape:
        return None
    grid = np.floor_divide(array.shape, own)
    return int(np.ravel_multi_index(tuple(np.floor_divide(index, own)), grid))


def _operand(value: Value, least: Any, greatest: Any, nans: Any, infs: Any, zeros: Any) -> Operand:
    has_finite = least <= greatest
    return Operand(
        shape=value.aval.shape,
        dtype=str(value.aval.dtype),
        min=float(least) if has_finite else None,
        max=float(greatest) if has_finite else None,
        nans=int(nans),
        infs=int(infs),
        zeros=int(zeros),
    )
