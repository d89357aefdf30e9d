"""Exports a user's prediction function, with the lookups taken out of its program."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from oarlock._base import batches, remote
from oarlock._base.trees import by_name
from oarlock._compat import read_arguments
from oarlock.embedding import Embedding, exported
from oarlock.embedding.structure import by_feature, like_features
from oarlock.runtime.messages import first_of
from oarlock.runtime.placing import to_host
from oarlock.storage import exports
from oarlock.storage.exports import Rows
from oarlock.training._feed import IS_REAL, SEQUENCE_LENGTHS, VECTORS, split_ids
from oarlock.training._state import TrainState, cooked, raw
from oarlock.training._steps import Steps


def export(
    steps: Steps,
    state: TrainState,
    embedding: Embedding | None,
    function: Callable[[Any, Any], Any],
    example: Any,
    out: remote.Location,
    int8: bool,
) -> None:
    first_of(lambda: exports.check_unused(out))
    example, _ = batches.checked(example)
    values, ids = split_ids(example, embedding)
    features, tables, given, described = {}, {}, {}, {}
    if embedding is not None:
        paths = by_feature(embedding, batches.paths(example)[batches.IDS], "The ids")
        given = {k: v for k, v in by_feature(embedding, ids, "The ids").items() if v is not None}
        for name in given:
            features[name] = feature = replace(embedding.features[name], max_ids_per_batch=None)
            if feature.output_shape is not None:
                raise ValueError(
                    f"Feature {name!r} has an output_shape, which fixes the batch size, so it "
                    "cannot be exported. Use max_sequence_length, or reshape in the function."
                )
            described[name] = exported.describe(feature) | {"path": paths[name]}
        for name in sorted({feature.table.name for feature in features.values()}):
            rows = Rows(np.asarray(embedding.weights(state.tables, name)))
            tables[name] = rows.as_int8() if int8 else rows
    originals = by_name({"params": state.params})
    params = {name: to_host(raw(leaf)) for name, leaf in originals.items()}
    inputs = by_name(values)

    def dense(arrays: dict[str, Any], parts: Any) -> Any:
        batch = jax.tree.unflatten(jax.tree.structure(values), [parts[0][name] for name in inputs])
        if isinstance(batch, Mapping):
            batch = {**batch, IS_REAL: jnp.ones(jax.tree.leaves(parts)[0].shape[0], bool)}
        if embedding is not None:
            batch |= {VECTORS: like_features(embedding, parts[1]), SEQUENCE_LENGTHS: parts[2]}
        leaves = [cooked(arrays[name], like) for name, like in originals.items()]
        return steps.apply(
            function, jax.tree.unflatten(jax.tree.structure(state.params), leaves), batch
        )

    def write() -> None:
        parts = jax.eval_shape(
            lambda x: x, (inputs, *exported.dense_inputs(given, features, tables))
        )
        try:
            program = exports.lowered(dense, params, parts)
        except jax.errors.InconclusiveDimensionOperation as error:
            raise ValueError(f"The function must work for any number of rows. {error}") from error
        read = read_arguments(dense, params, parts)[1][0]
        # Something has to say how many rows there are.
        used = [name for name in inputs if read[name]] or ([] if features else list(inputs))
        exports.write(out, {"features": described, "inputs": used}, tables, params, program)

    first_of(write)
