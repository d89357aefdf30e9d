"""Exports a user's prediction function with a run's weights.

The lookups are left out of the exported program. A server does them in NumPy on the mapped tables,
and gives the program three dicts of arrays by name: the batch's values, the features' vectors, and
the lengths of their sequences. A table that the function searches is among its parameters.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from oarlock._base import batches, remote
from oarlock._base.trees import by_name
from oarlock._base.types import JsonObject, PyTree
from oarlock._compat import used_arguments
from oarlock.embedding import Feature, exported
from oarlock.embedding.structure import by_feature, like_features
from oarlock.runtime.messages import first_of
from oarlock.runtime.placing import to_host
from oarlock.storage import exports
from oarlock.training._feed import IS_REAL, SEQUENCE_LENGTHS, VECTORS, split_ids
from oarlock.training._model import PredictionFunction
from oarlock.training._run import Run
from oarlock.training._searching import Search, in_tables, stand_in
from oarlock.training._state import unwrap_prng_key, wrap_prng_key

#: Comes before the names of the arrays of a table that the function searches.
_SEARCHED = "searched/"


class _Lookups(NamedTuple):
    """The features that an example uses. Each field is by feature name, but for the tables."""

    features: dict[str, Feature]
    example_ids: dict[str, PyTree]
    descriptions: dict[str, JsonObject]
    tables: dict[str, exports.Rows]


def export(
    run: Run,
    function: PredictionFunction,
    example: PyTree,
    out: remote.Location,
    int8: bool,
    base: remote.Location | None,
) -> None:
    """Write the export. All processes call this together, and process 0 writes."""
    first_of(lambda: exports.check_unused(out))
    model = run.steps.model
    example, _ = batches.checked(example)
    example_values, _ = split_ids(example, model.embedding)
    named_values = by_name(example_values)
    lookups = _lookups_of(
        run, example, int8, is_version=base is not None or exports.is_version(out)
    )
    named_params = by_name({"params": run.state.params})
    params = {name: to_host(unwrap_prng_key(leaf)) for name, leaf in named_params.items()}

    def dense_part(params: PyTree, parts: PyTree, search: Search | None = None) -> PyTree:
        values, vectors, sequence_lengths = parts
        inputs = _shaped_like(example_values, [values[name] for name in named_values])
        if isinstance(inputs, Mapping):
            rows = jax.tree.leaves(parts)[0].shape[0]
            inputs = {**inputs, IS_REAL: jnp.ones(rows, bool)}
        if model.embedding is not None:
            inputs[VECTORS] = like_features(model.embedding, vectors)
            inputs[SEQUENCE_LENGTHS] = sequence_lengths
        leaves = [wrap_prng_key(params[name], like) for name, like in named_params.items()]
        search = search or Search(functools.partial(_search, params))
        return model.predictions(function, _shaped_like(run.state.params, leaves), inputs, search)

    kinds = {name: stored["kind"] for name, stored in lookups.descriptions.items()}
    looked_up = exported.dense_inputs(lookups.example_ids, lookups.features, lookups.tables, kinds)
    parts = jax.eval_shape(lambda x: x, (named_values, *looked_up))
    searched: set[str] = set()
    outline = functools.partial(
        dense_part, search=stand_in(in_tables(model.embedding, run.state.tables), searched)
    )
    if model.embedding is not None:
        jax.eval_shape(outline, params, parts)
        for table in sorted(searched):
            arrays = exported.arrays_to_search(model.embedding, run.state.tables, table)
            params |= {f"{_SEARCHED}{table}/{part}": array for part, array in arrays.items()}

    def write() -> None:
        try:
            program = exports.lowered(dense_part, params, parts)
        except jax.errors.InconclusiveDimensionOperation as error:
            raise ValueError(f"The function must work for any number of rows. {error}") from error
        _, (is_read, _, _) = used_arguments(dense_part, params, parts)
        needed = [name for name in named_values if is_read[name]]
        if not needed and not lookups.features:
            # Something has to tell the server how many rows there are.
            needed = list(named_values)
        description = {
            "features": lookups.descriptions,
            "inputs": needed,
            # A server pads requests to a few sizes only if that cannot change a result.
            "pad_batches": run.steps.padding.is_harmless(dense_part, outline, params, parts),
        }
        exports.write(out, description, lookups.tables, params, program, base)

    first_of(write)


def _search(params: PyTree, table: str, queries: jax.Array, k: int) -> tuple[jax.Array, PyTree]:
    prefix = f"{_SEARCHED}{table}/"
    arrays = {name.removeprefix(prefix): x for name, x in params.items() if name.startswith(prefix)}
    return exported.search(arrays, queries, k)


def _lookups_of(run: Run, example: PyTree, int8: bool, is_version: bool) -> _Lookups:
    lookups = _Lookups({}, {}, {}, {})
    embedding = run.feeder.embedding
    if embedding is None:
        return lookups
    paths = by_feature(embedding, batches.paths(example)[batches.IDS], "The ids")
    for name, ids in by_feature(embedding, example[batches.IDS], "The ids").items():
        if ids is None:
            continue
        feature = dataclasses.replace(embedding.features[name], max_ids_per_batch=None)
        if feature.output_shape is not None:
            raise ValueError(
                f"Feature {name!r} has an output_shape, which fixes the batch size, so it "
                "cannot be exported. Use max_sequence_length, or reshape in the function."
            )
        lookups.features[name] = feature
        lookups.example_ids[name] = ids
        description = exported.describe(embedding, run.state.tables, feature)
        lookups.descriptions[name] = description | {"path": paths[name]}
    for table in sorted({feature.table.name for feature in lookups.features.values()}):
        lookups.tables[table] = exported.rows_of(
            embedding, run.state.tables, table, int8=int8, is_version=is_version
        )
    return lookups


def _shaped_like(tree: PyTree, leaves: list[jax.Array]) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)
