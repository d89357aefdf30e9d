"""Every lookup case recorded from TensorFlow, through `Embedding` and through `ol.lookup`."""

import functools
import re

import jax
import numpy as np
import pytest

import oarlock as ol
from tests.oracle import bags, recorded

pytestmark = pytest.mark.skip_backends("cpu_multi")

RECORD = recorded("embedding_lookup")
CASES = {case["name"]: case for case in RECORD["cases"]}
TABLES = {name: np.float32(values) for name, values in RECORD["tables"].items()}

# Where TensorFlow's sparse input departs from its ragged input, we give the ragged result.
# docs/reference/tensorflow.md lists these.
REPLACED = {
    **{f"{c}/sparse/negative_weights": f"{c}/ragged/negative_weights" for c in ("mean", "sqrtn")},
    **{f"{c}/sparse/negative_ids": "refused/ragged/negative_id" for c in ("sum", "mean", "sqrtn")},
    "quirk/sparse/unvalidated_drops_trailing_empty_rows": "mean/ragged/unweighted",
}


def input_for(spec):
    if spec["format"] == "dense":
        if "weights" in spec:  # only Bags carry weights, and they need lengths
            return ol.Bags(spec["ids"], None, spec["weights"])
        return np.array(spec["ids"])
    ids, weights = spec["ids"], spec.get("weights")
    if "dense_shape" in spec:
        ids, weights = ([bag for row in x for bag in row] if x else x for x in (ids, weights))
    return bags(ids, weights)


def feature_for(case, spec):
    # The recorded quantization has no effect in TensorFlow; test_lookup.py checks that ours does.
    return ol.Feature(
        ol.Table(spec["table"], *TABLES[spec["table"]].shape, ol.optim.SGD(1.0)),
        case["combiner"],
        max_sequence_length=spec.get("max_sequence_length", 0),
        output_shape=spec.get("output_shape"),
    )


@functools.cache
def embedding_for(kernels):
    """It has the features of all cases, so that cases of one shape share their programs."""
    features = {
        name: {key: feature_for(case, spec) for key, spec in case["features"].items()}
        for name, case in CASES.items()
    }
    return ol.Embedding(features, kernels=kernels)


def run(case, kernels):
    """The vectors, and a function from cotangents to table gradients."""
    embedding, name = embedding_for(kernels), case["name"]
    state = embedding.init(jax.random.key(0), weights=TABLES)
    ids = embedding.prepare(
        {name: {key: input_for(spec) for key, spec in case["features"].items()}}
    )

    def gradients(cotangents):
        new = embedding.update(state, ids, {name: cotangents})
        return {table: weights - embedding.weights(new, table) for table, weights in TABLES.items()}

    return embedding.lookup(state, ids)[name], gradients


def check(vectors, gradients, expected):
    for name, shape in expected["output_shapes"].items():
        assert list(vectors[name].shape) == shape
        np.testing.assert_allclose(vectors[name], expected["outputs"][name], **RECORD["tolerance"])
    actual = gradients({name: np.float32(x) for name, x in expected["cotangents"].items()})
    for name, gradient in expected["table_gradients"].items():
        np.testing.assert_allclose(actual[name], gradient, **RECORD["tolerance"])


@pytest.mark.parametrize("name", CASES)
def test_embedding(kernels, name):
    expected = CASES[REPLACED.get(name, name)]["expected"]
    if "error" in expected:
        with pytest.raises((ValueError, TypeError), match=f"Feature '{name}/x'"):
            run(CASES[name], kernels)
    else:
        check(*run(CASES[name], kernels), expected)


@pytest.mark.parametrize(
    "name", [n for n in CASES if re.match("dense|(sum|mean|sqrtn)/rag.*weight", n)]
)
def test_plain_lookup(backend, name):
    case = CASES[name]

    def look(tables):
        ids = input_for(case["features"]["x"])
        return {"x": ol.lookup(tables["main"], ids, combiner=case["combiner"])}

    vectors, pull_back = jax.vjp(jax.jit(look), TABLES)
    check(vectors, lambda cotangents: pull_back(cotangents)[0], case["expected"])
