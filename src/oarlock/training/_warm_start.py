"""Gives a new run its initial values from another run, or from arrays by name.

Arrays go by the names that a checkpoint gives them: "params/...", "optimizer/...", and for a table
"table/NAME/weights" and "table/NAME/slots/SLOT". The user calls a whole table "table/NAME".
"""

import os
import re
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TypeAlias, TypeVar

import jax
import numpy as np
from numpy.typing import ArrayLike

from oarlock._base import remote
from oarlock._base.checks import matching, suggest
from oarlock._base.trees import by_name
from oarlock._base.types import HostArray, PyTree
from oarlock.embedding import Embedding, Table, stored
from oarlock.optim import Optimizer
from oarlock.runtime.placing import to_host
from oarlock.storage.checkpoints import Checkpoint, series_in
from oarlock.training._state import TrainState, unwrap_prng_key, wrap_prng_key

#: The values that an array's first rows stand for.
Vocabulary: TypeAlias = Sequence[Hashable]
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class WarmStart:
    """Gives a new run its initial parameters and tables from another run, or from arrays.

    A run that already has checkpoints of its own resumes from those, and ignores its warm start.

    Names are paths, such as "params/layers/0/weight", and "table/NAME" for a table. The `Trainer`
    raises a ValueError if the source lacks one, or has it in another shape.

    Attributes:
        source: A run's folder, for its best checkpoint or else its latest; or one checkpoint.
            It may be an s3:// or gs:// URL. Or arrays by name, as `read_tensorflow` gives.
        pattern: A regular expression that is searched for in each name. Only the matching
            parameters and tables are loaded, and the others start afresh.
        renamed: Maps a name in the new run to its name in `source`. If `source` is arrays by name,
            this may also pick parts of the optimizers' state: "table/NAME/slots/SLOT",
            "embedding/step", and paths such as "optimizer/0/mu/w".
        vocabularies: By name, the (old, new) values that the first rows stand for. A value keeps
            its row's contents, a new one starts afresh, and rows after the values, such as those
            for unknown ones, move up or down with the end of the list. Without one, a table may
            have grown at its end. A table with keys needs none, and may have any capacity.
        with_optimizer_state: Whether to load the optimizers' slots, moments and step counts too, so
            that schedules go on from where they were.

    Example:
        The value "b" moves to the front, and "c" is new:

        >>> import numpy as np, optax, oarlock as ol
        >>> start = ol.training.WarmStart(
        ...     {"params/bias": [1.0, 2.0]}, vocabularies={"params/bias": ("ab", "bca")}
        ... )
        >>> loss = lambda params, ids, key: params["bias"][ids] ** 2
        >>> trainer = ol.Trainer(loss, {"bias": np.zeros(3)}, optax.sgd(0.1), warm_start=start)
        >>> trainer.params["bias"].tolist()
        [2.0, 0.0, 1.0]
    """

    source: str | os.PathLike[str] | Mapping[str, ArrayLike]
    pattern: str = ""
    _: KW_ONLY
    renamed: Mapping[str, str] = field(default_factory=dict)
    vocabularies: Mapping[str, tuple[Vocabulary, Vocabulary]] = field(default_factory=dict)
    with_optimizer_state: bool = False


def warm_started(
    start: WarmStart, dense: TrainState, embedding: Embedding | None, key: jax.Array
) -> TrainState:
    """`dense` with the source's values, and with tables. `key` draws the rows that are new."""
    loader = _Loader(start, by_name(dense), embedding)
    state = jax.tree.unflatten(jax.tree.structure(dense), loader.dense_arrays())
    return state if embedding is None else state._replace(tables=loader.tables(embedding, key))


class _Loader:
    """Reads what a warm start asks for, and fits it to the new run's arrays."""

    def __init__(
        self, start: WarmStart, fresh: dict[str, jax.Array], embedding: Embedding | None
    ) -> None:
        self._start = start
        self._fresh = fresh
        self._embedding = embedding
        self._table_names = [f"table/{name}" for name in (embedding.tables if embedding else ())]
        self._param_names = [name for name in fresh if name.split("/")[0] == "params"]
        known = [*self._param_names, *self._table_names]
        self._chosen = sorted(matching("pattern", start.pattern, known))
        _check_among(start.vocabularies, self._chosen)
        #: The source's arrays, under the names that the new run's checkpoints will give them.
        self._loaded: dict[str, HostArray]
        if isinstance(start.source, Mapping):
            self._loaded = self._from_arrays(start.source)
        else:
            _check_among(start.renamed, self._chosen)
            self._loaded = _read_from_run(start.source, self._from_checkpoint)

    def dense_arrays(self) -> list[jax.Array]:
        """The dense state's arrays in order, each either loaded or fresh."""
        arrays = []
        for name, leaf in self._fresh.items():
            if name in self._loaded:
                fresh = unwrap_prng_key(leaf)
                values = self._fitted(name, self._loaded[name], to_host(fresh))
                placed = jax.make_array_from_callback(
                    fresh.shape, fresh.sharding, values.__getitem__
                )
                leaf = wrap_prng_key(placed, leaf)
            arrays.append(leaf)
        return arrays

    def tables(self, embedding: Embedding, key: jax.Array) -> PyTree:
        """The embedding's state."""
        weights = {}
        slots = {}
        keys = {}
        for table, spec in embedding.tables.items():
            if f"table/{table}" in self._chosen:
                self._check_same_keys(spec)
                if spec.keys is not None:
                    keys[table], by_key = stored.by_key(table, self._loaded)
                    self._loaded |= by_key
                weights[table] = stored.decayed_weights(table, self._loaded.get)
                prefix = stored.stored_name(table, "slots/")
                slots[table] = _under(prefix, self._loaded) if self._takes_slots() else {}
        remapped = [table for table in weights if f"table/{table}" in self._start.vocabularies]
        if remapped:
            fresh = embedding.init(key)
            for table in remapped:
                name = f"table/{table}"
                weights[table] = self._fitted(name, weights[table], embedding.weights(fresh, table))
                fresh_slots = embedding.slots(fresh, table) if slots[table] else {}
                for slot in slots[table].keys() & fresh_slots.keys():
                    slots[table][slot] = self._fitted(name, slots[table][slot], fresh_slots[slot])
            # The devices need no room for two states.
            del fresh
        step = int(self._loaded.get(stored.STEP, 0)) if self._takes_slots() else 0
        return embedding.init(key, weights=weights, slots=slots, step=step, keys=keys)

    def _check_same_keys(self, table: Table) -> None:
        """Row numbers cannot stand for keys, nor keys for row numbers."""
        had_keys = stored.has_keys(table.name, self._loaded)
        if had_keys != (table.keys is not None):
            then, now = ("keys", "row numbers") if had_keys else ("row numbers", "keys")
            raise ValueError(
                f"Table {table.name!r} has {then} in the warm start's source, but {now} here. "
                "Narrow the pattern."
            )
        if had_keys and f"table/{table.name}" in self._start.vocabularies:
            raise ValueError(f"Table {table.name!r} has keys, so it needs no vocabularies.")

    def _takes_slots(self) -> bool:
        """A checkpoint's slots are read in any case, since pending decay depends on them."""
        return self._start.with_optimizer_state or isinstance(self._start.source, Mapping)

    def _from_arrays(self, arrays: Mapping[str, ArrayLike]) -> dict[str, HostArray]:
        start = self._start
        optimizer_names = [*self._dense_optimizer_names(), *self._table_optimizer_names()]
        _check_among(start.renamed, [*self._chosen, *optimizer_names])
        needed = [*self._chosen, *optimizer_names] if start.with_optimizer_state else self._chosen
        loaded = {}
        for name in dict.fromkeys([*needed, *start.renamed]):
            source_name = start.renamed.get(name, name)
            if source_name not in arrays:
                raise ValueError(
                    f"The warm start's arrays have no {source_name!r}. "
                    f"{suggest(source_name, arrays)} Say in renamed which is {name!r}, or narrow "
                    "the pattern."
                )
            stored_name = f"{name}/weights" if name in self._table_names else name
            loaded[stored_name] = np.asarray(arrays[source_name])
        if stored.STEP in loaded:
            loaded[stored.STEP] = self._fitted(stored.STEP, loaded[stored.STEP], np.int32(0))
        return loaded

    def _from_checkpoint(self, checkpoint: Checkpoint) -> dict[str, HostArray]:
        names = self._chosen
        if self._start.with_optimizer_state:
            names = [*names, *self._dense_optimizer_names()]
        # From a stored name in the new run to the one in the checkpoint.
        sources = {stored.STEP: stored.STEP} if stored.STEP in checkpoint.arrays else {}
        for name in names:
            old = self._name_in_checkpoint(name)
            is_table = name in self._table_names
            if (f"{old}/weights" if is_table else old) not in checkpoint.arrays:
                known = [re.sub("^(table/.*)/weights$", r"\1", n) for n in checkpoint.arrays]
                raise ValueError(
                    f"{checkpoint.path} has no {old!r}. {suggest(old, known)} "
                    "Rename it, or narrow the pattern."
                )
            if not is_table:
                sources[name] = old
                continue
            for part in stored.parts_of(old.removeprefix("table/"), checkpoint.arrays):
                sources[f"{name}/{part}"] = f"{old}/{part}"
        arrays = checkpoint.read(set(sources.values()))
        # Pending decay is applied in place, so two tables must not share their source's array.
        is_shared = len(arrays) < len(sources)
        return {
            new: arrays[old].copy() if is_shared else arrays[old] for new, old in sources.items()
        }

    def _name_in_checkpoint(self, name: str) -> str:
        """An array of the dense optimizer is renamed with its parameter."""
        param = self._param_of(name)
        if param is None:
            return self._start.renamed.get(name, name)
        old_param = self._start.renamed.get(param, param)
        return name.removesuffix(param.removeprefix("params")) + old_param.removeprefix("params")

    def _param_of(self, name: str) -> str | None:
        """For an array of the dense optimizer, the parameter whose path its own ends with."""
        if not name.startswith("optimizer"):
            return None
        params = [p for p in self._param_names if name.endswith(p.removeprefix("params"))]
        return max(params, key=len, default=None)

    def _dense_optimizer_names(self) -> list[str]:
        """The chosen parameters' moments, and whatever belongs to no parameter, such as counts."""
        names = [name for name in self._fresh if name.startswith("optimizer")]
        return [name for name in names if self._param_of(name) in (None, *self._chosen)]

    def _table_optimizer_names(self) -> list[str]:
        """The chosen tables' slots, and their step count."""
        tables = self._embedding.tables.values() if self._embedding else ()
        chosen = [table for table in tables if f"table/{table.name}" in self._chosen]
        names = []
        for table in chosen:
            slots = table.optimizer.slots() if isinstance(table.optimizer, Optimizer) else ()
            names += [stored.stored_name(table.name, f"slots/{slot}") for slot in slots]
        return [*names, stored.STEP] if chosen else []

    def _vocabularies_of(self, name: str) -> tuple[Vocabulary, Vocabulary] | None:
        """A moment that has its parameter's rows follows its parameter's vocabularies."""
        param = self._param_of(name)
        if param is not None and self._fresh[name].shape[:1] == self._fresh[param].shape[:1]:
            name = param
        return self._start.vocabularies.get(name)

    def _fitted(self, name: str, old: HostArray, fresh: ArrayLike) -> HostArray:
        """The old values in the dtype and the rows of the fresh ones."""
        result = np.array(fresh)
        vocabularies = self._vocabularies_of(name)
        is_from_arrays = isinstance(self._start.source, Mapping)
        first_fixed_axis = 0 if vocabularies is None else 1
        if old.shape[first_fixed_axis:] != result.shape[first_fixed_axis:]:
            source = "its source" if is_from_arrays else self._start.source
            raise ValueError(
                f"{name!r} has shape {old.shape} in {source}, but {result.shape} now. "
                "Give its vocabularies, or narrow the pattern."
            )
        if is_from_arrays and result.dtype.kind in "iu":
            _check_holds(name, old, result.dtype)
        if vocabularies is None:
            return old.astype(result.dtype)
        _copy_rows_by_value(name, old, result, *vocabularies)
        return result


def _read_from_run(
    source: remote.Location, read: Callable[[Checkpoint], dict[str, HostArray]]
) -> dict[str, HostArray]:
    """`read` of the checkpoint at `source`, or of the best of the run there."""
    names = remote.names(source)
    if "checkpoints" not in names and any(name.endswith((".index", ".pb")) for name in names):
        raise ValueError(
            f"{source} is a TensorFlow checkpoint. Pass WarmStart(read_tensorflow(path)) instead."
        )
    path = Path(source)
    if not (path.name.isdecimal() and path.parent.name == "checkpoints"):
        return series_in(source).load("best", read, warnings.warn)
    run: remote.Location = path.parent.parent
    if remote.is_remote(source):
        run = os.fspath(source).rstrip("/").rsplit("/", 2)[0]
    return series_in(run).load(int(path.name), read, warnings.warn)


def _copy_rows_by_value(
    name: str, old: HostArray, new: HostArray, old_values: Vocabulary, new_values: Vocabulary
) -> None:
    """Give each value that both vocabularies have its old row in `new`."""
    if len(old_values) > len(old) or len(new_values) > len(new):
        raise ValueError(
            f"{name!r} had {len(old)} rows and has {len(new)}, too few for vocabularies of "
            f"{len(old_values)} and {len(new_values)} values."
        )
    row_of = {_as_text(value): row for row, value in enumerate(old_values)}
    old_rows = np.fromiter((row_of.get(_as_text(v), -1) for v in new_values), int, len(new_values))
    is_known = old_rows >= 0
    new[: len(new_values)][is_known] = old[old_rows[is_known]]
    # With another number of rows after the values, unknown values would hash to other ones.
    if len(old) - len(old_values) == len(new) - len(new_values):
        new[len(new_values) :] = old[len(old_values) :]


def _check_holds(name: str, values: HostArray, dtype: np.dtype[np.generic]) -> None:
    with np.errstate(invalid="ignore"):
        is_changed = values.astype(dtype) != values
    if is_changed.any():
        raise ValueError(
            f"{name!r} is {dtype}, which cannot hold its source's {values[is_changed][0]}. "
            "A step count is TensorFlow's global_step or iterations."
        )


def _check_among(names: Iterable[str], chosen: Collection[str]) -> None:
    for name in names:
        if name not in chosen:
            raise ValueError(f"{name!r} is not among the names to load. {suggest(name, chosen)}")


def _as_text(value: Hashable) -> Hashable:
    """TensorFlow keeps a vocabulary as bytes."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


def _under(prefix: str, named: Mapping[str, _Value]) -> dict[str, _Value]:
    """The entries whose names start with `prefix`, without it."""
    return {name.removeprefix(prefix): x for name, x in named.items() if name.startswith(prefix)}
