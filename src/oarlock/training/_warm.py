"""Initial values from another run, or from arrays."""

import os
import re
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from oarlock._base import remote
from oarlock._base.checks import matching, suggest
from oarlock._base.trees import by_name
from oarlock.embedding import Embedding
from oarlock.embedding import stored as _stored
from oarlock.optim import Optimizer
from oarlock.runtime.placing import to_host
from oarlock.storage.checkpoints import Checkpoint, series_in
from oarlock.training._state import TrainState, cooked, raw

Vocabulary = Sequence[Hashable]


@dataclass(frozen=True)
class WarmStart:
    """Where a new run's parameters and tables come from. Its own checkpoints come first.

    Names are paths, such as "params/layers/0/weight", and "table/NAME" for a table.

    Attributes:
        source: A run's folder, for its best checkpoint or else its latest; or one checkpoint.
            It may be an s3:// or gs:// URL. Or arrays by name, as `read_tensorflow` gives.
        pattern: A regular expression. Names in which it is not found start afresh.
        renamed: From a name here to the name in `source`. If that has arrays by name, this may
            also pick parts of the optimizers' state: "table/NAME/slots/SLOT", "embedding/step",
            and paths such as "optimizer/0/mu/w".
        vocabularies: By name, the (old, new) values that the first rows stand for. A value keeps
            its row's contents, a new one starts afresh, and rows after the values, such as those
            for unknown ones, move up or down with the end of the list. Without one, a table may
            have grown at its end.
        with_optimizer_state: Also take their slots and moments, and the optimizers' step counts,
            so that schedules go on from where they were.
    """

    source: str | os.PathLike[str] | Mapping[str, Any]
    pattern: str = ""
    _: KW_ONLY
    renamed: Mapping[str, str] = field(default_factory=dict)
    vocabularies: Mapping[str, tuple[Vocabulary, Vocabulary]] = field(default_factory=dict)
    with_optimizer_state: bool = False


def warm_started(
    start: WarmStart, dense: TrainState, embedding: Embedding | None, key: jax.Array
) -> TrainState:
    leaves = by_name(dense)
    tables = {f"table/{name}": name for name in (embedding.tables if embedding else ())}
    known = [*(name for name in leaves if name.split("/")[0] == "params"), *tables]
    chosen = sorted(matching("pattern", start.pattern, known))
    _check_among(start.vocabularies, chosen)
    if isinstance(start.source, Mapping):
        start, saved = _given(start, start.source, leaves, chosen, embedding)
        chosen += [name for name in saved if name.startswith("optimizer")]
    else:
        source = start.source
        _check_among(start.renamed, chosen)
        if start.with_optimizer_state:
            start, moments = _with_moments(start, leaves, chosen)
            chosen += moments
        saved = _read(start, source, chosen, tables)

    for name in (name for name in chosen if name not in tables):
        fresh = raw(leaves[name])
        values = _fitted(start, name, saved[start.renamed.get(name, name)], to_host(fresh))
        placed = jax.make_array_from_callback(fresh.shape, fresh.sharding, values.__getitem__)
        leaves[name] = cooked(placed, leaves[name])
    state = jax.tree.unflatten(jax.tree.structure(dense), leaves.values())
    if embedding is None:
        return state

    weights, slots = {}, {}
    fresh = embedding.init(key) if tables.keys() & start.vocabularies.keys() else None
    for name, table in ((name, tables[name]) for name in chosen if name in tables):
        old = start.renamed.get(name, name)
        weights[table] = _stored.settled_weights(old.removeprefix("table/"), saved.get)
        slots[table] = _under(f"{old}/slots/", saved) if start.with_optimizer_state else {}
        if name in start.vocabularies:
            assert fresh is not None
            weights[table] = _fitted(start, name, weights[table], embedding.weights(fresh, table))
            for slot, values in embedding.slots(fresh, table).items() if slots[table] else ():
                if slot in slots[table]:
                    slots[table][slot] = _fitted(start, name, slots[table][slot], values)
    del fresh
    step = saved.get(_stored.STEP, 0) if start.with_optimizer_state else 0
    return state._replace(tables=embedding.init(key, weights=weights, slots=slots, step=int(step)))


def _check_among(names: Iterable[str], chosen: list[str]) -> None:
    for name in names:
        if name not in chosen:
            raise ValueError(f"{name!r} is not among the names to load. {suggest(name, chosen)}")


def _given(
    start: WarmStart,
    arrays: Mapping[str, Any],
    leaves: Mapping[str, Any],
    chosen: list[str],
    embedding: Embedding | None,
) -> tuple[WarmStart, dict[str, NDArray[Any]]]:
    """The arrays under the names that a checkpoint gives them, and the settings to load those."""
    with_moments, optional = _with_moments(start, leaves, chosen)
    for name, table in embedding.tables.items() if embedding else ():
        if f"table/{name}" in chosen and isinstance(table.optimizer, Optimizer):
            optional += [_stored.stored_name(name, f"slots/{s}") for s in table.optimizer.slots()]
    optional += [_stored.STEP] * any(name not in leaves for name in chosen)
    _check_among(start.renamed, [*chosen, *optional])
    needed = [*chosen, *optional] if start.with_optimizer_state else chosen
    theirs = {name: name for name in needed} | dict(start.renamed)
    for name, old in theirs.items():
        if old not in arrays:
            raise ValueError(
                f"The warm start's arrays have no {old!r}. {suggest(old, arrays)} Say in renamed "
                f"which is {name!r}, or narrow the pattern."
            )
    saved = {
        name + "/weights" * (name in chosen and name not in leaves): np.asarray(arrays[old])
        for name, old in theirs.items()
    }
    if _stored.STEP in saved:
        _fitted(start, _stored.STEP, saved[_stored.STEP], np.int32(0))
    return replace(with_moments, renamed={}, with_optimizer_state=True), saved


def _with_moments(
    start: WarmStart, leaves: Mapping[str, Any], chosen: list[str]
) -> tuple[WarmStart, list[str]]:
    """The optimizer's arrays to load. One whose name ends as a parameter's goes with that."""
    endings = {name.removeprefix("params"): name for name in leaves if name.startswith("params")}
    renamed, vocabularies, moments = dict(start.renamed), dict(start.vocabularies), []
    for name in (name for name in leaves if name.startswith("optimizer")):
        ending = max(filter(name.endswith, endings), key=len, default=None)
        if ending is None:
            moments.append(name)
        elif (owner := endings[ending]) in chosen:
            moments.append(name)
            renamed[name] = name.removesuffix(ending) + renamed.get(owner, owner).removeprefix(
                "params"
            )
            if owner in vocabularies and leaves[name].shape[:1] == leaves[owner].shape[:1]:
                vocabularies[name] = vocabularies[owner]
    return replace(start, renamed=renamed, vocabularies=vocabularies), moments


def _read(
    start: WarmStart, source: remote.Location, chosen: list[str], tables: Mapping[str, str]
) -> dict[str, Any]:
    def read(checkpoint: Checkpoint) -> dict[str, NDArray[Any]]:
        stored = checkpoint.arrays
        wanted = {_stored.STEP} & stored.keys()
        for name in chosen:
            old = start.renamed.get(name, name)
            if (f"{old}/weights" if name in tables else old) not in stored:
                known = [re.sub("^(table/.*)/weights$", r"\1", name) for name in stored]
                raise ValueError(
                    f"{checkpoint.path} has no {old!r}. {suggest(old, known)} "
                    "Rename it, or narrow the pattern."
                )
            parts = re.escape(old) + (
                "/(weights|stamps|clock|slots/[^/]*)" if name in tables else ""
            )
            wanted |= set(filter(re.compile(parts).fullmatch, stored))
        return checkpoint.read(wanted)

    path, names = Path(source), remote.names(source)
    if "checkpoints" not in names and any(n.endswith((".index", ".pb")) for n in names):
        raise ValueError(f"{source} is TensorFlow's. Give WarmStart read_tensorflow of it.")
    if path.name.isdecimal() and path.parent.name == "checkpoints":
        url = os.fspath(source).rstrip("/").rsplit("/", 2)[0]
        run = url if remote.is_remote(source) else path.parent.parent
        return series_in(run).load(int(path.name), read, warnings.warn)
    return series_in(source).load("best", read, warnings.warn)


def _fitted(start: WarmStart, name: str, old: NDArray[Any], fresh: Any) -> NDArray[Any]:
    fresh = np.array(fresh)
    is_mapped = name in start.vocabularies
    if old.shape[is_mapped:] != fresh.shape[is_mapped:]:
        source = "its source" if isinstance(start.source, Mapping) else start.source
        raise ValueError(
            f"{name!r} has shape {old.shape} in {source}, but {fresh.shape} now. "
            "Give its vocabularies, or narrow the pattern."
        )
    if isinstance(start.source, Mapping) and fresh.dtype.kind in "iu":
        with np.errstate(invalid="ignore"):
            is_changed = old.astype(fresh.dtype) != old
        if is_changed.any():
            raise ValueError(
                f"{name!r} is {fresh.dtype}, which cannot hold its source's "
                f"{old[is_changed][0]}. A step count is TensorFlow's global_step or iterations."
            )
    if not is_mapped:
        return old.astype(fresh.dtype)
    old_values, new_values = start.vocabularies[name]
    if len(old_values) > len(old) or len(new_values) > len(fresh):
        raise ValueError(
            f"{name!r} had {len(old)} rows and has {len(fresh)}, too few for vocabularies of "
            f"{len(old_values)} and {len(new_values)} values."
        )
    old_rows = {_as_text(value): row for row, value in enumerate(old_values)}
    rows = np.fromiter((old_rows.get(_as_text(v), -1) for v in new_values), int, len(new_values))
    fresh[: len(rows)][rows >= 0] = old[rows[rows >= 0]]
    # With another number of them, unknown values would hash to other rows.
    if len(old) - len(old_values) == len(fresh) - len(rows):
        fresh[len(rows) :] = old[len(old_values) :]
    return fresh


def _as_text(value: Hashable) -> Hashable:
    """TensorFlow keeps a vocabulary as bytes."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


def _under(prefix: str, arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}
