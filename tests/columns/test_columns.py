"""The feature columns, checked against ids that were recorded from TensorFlow's."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import oarlock as ol
from oarlock.columns import (
    Bucketized,
    Crossed,
    Hashed,
    Identity,
    Numeric,
    Sequence,
    Shared,
    Vocabulary,
    Weighted,
)
from oarlock.columns.arrow import fingerprints
from tests.oracle import recorded

RECORDED = recorded("feature_columns")


def lists(bags, part="values"):
    return [x.tolist() for x in np.split(getattr(bags, part), np.cumsum(bags.lengths)[:-1])]


def build(spec):
    key, default = spec.get("key"), spec.get("default_value")
    match spec["type"]:
        case "raw":
            return key
        case "hash_bucket":
            return Hashed(key, spec["hash_bucket_size"])
        case "vocabulary":
            return Vocabulary(key, spec["vocabulary"], spec.get("num_oov_buckets", 0), default)
        case "identity":
            return Identity(key, spec["num_buckets"], default)
        case "bucketized":
            return Bucketized(key, spec["boundaries"], width=spec.get("width"))
    options = {"hash_key": spec["hash_key"]} if "hash_key" in spec else {}
    return Crossed(list(map(build, spec["keys"])), spec["hash_bucket_size"], **options)


def table_of(case):
    """With null where TensorFlow's dense input has a sentinel."""
    has_sentinels = case["column"]["type"] in ("hash_bucket", "vocabulary", "identity")

    def cell(key, value):
        if key == "v":
            return float(value)
        return (
            None if has_sentinels and key in case["dense_inputs"] and value in ("", -1) else value
        )

    return pa.table(
        {k: [[cell(k, v) for v in r] for r in rows] for k, rows in case["inputs"].items()}
    )


@pytest.mark.parametrize("case", RECORDED["cases"], ids=lambda case: case["name"])
def test_ids_are_tensorflows(case):
    spec, expected = case["column"], case["expected"]
    if case["name"] == "refused/hash_dtype_mismatch":  # There is no declared type to contradict.
        assert lists(build(spec).encode(table_of(case))) == lists(build(spec).encode({"x": ["1"]}))
        return
    if case["name"] == "crossed/dense_raw_key_goes_last":  # Keys stay in the order given.
        spec = spec | {"keys": spec["keys"][::-1]}
    if "error" in expected:
        with pytest.raises(ValueError):
            build(spec).encode(table_of(case))
        return
    column, ids = build(spec), expected["ids"]
    if spec["type"] == "vocabulary":  # A lookup drops TensorFlow's -1.
        ids = [[i for i in row if i != -1] for row in ids]
    bags = column.encode(table_of(case))
    assert (lists(bags), column.buckets) == (ids, expected["num_buckets"])
    assert bags.values.dtype == np.int64


def test_fingerprints_are_tensorflows():
    text, expected = zip(*(pair.values() for pair in RECORDED["fingerprints"]), strict=True)
    assert fingerprints(pa.array(text, pa.binary())).tolist() == list(map(int, expected))


def test_every_way_to_hold_a_column_gives_the_same_ids():
    column, values = Hashed("x", 2**40), [7, None, 2**32 + 7]
    expected = lists(column.encode({"x": ["7", None, str(2**32 + 7)]}))
    assert len({*expected[0], *expected[2]}) == 2
    text = [v and str(v) for v in values]
    for table in [
        pa.table({"x": pa.chunked_array([values[:1], values[1:]])}),
        pa.record_batch({"x": pa.array([0, *values], pa.uint64())}).slice(1),
        pa.table({"x": [[0], [7, None], None, [2**32 + 7]]}).slice(1),
        pa.table({"x": pa.array(text).dictionary_encode()}),
        pd.DataFrame({"x": values}),
        pl.DataFrame({"x": text}),
        pl.DataFrame({"x": [["7"], [], text[2:]]}),
    ]:
        assert lists(column.encode(table)) == expected
    for column in (Hashed("x", 5), Identity("x", 5), Bucketized("x", [1]), Crossed(["x", "x"], 5)):
        assert lists(column.encode({"x": [None, None]})) == [[], []]


def test_weights_follow_their_ids_into_a_lookup(tmp_path):
    (tmp_path / "v.txt").write_bytes(b"\xef\xbb\xbfa\r\nb\r\n")
    column = Weighted(Vocabulary.from_file("x", tmp_path / "v.txt"), "w")
    bags = column.encode({"x": [["b", "z", None, "a"], [], ["z"]], "w": [[2, 3, 4, 5], [], [6]]})
    assert (lists(bags), lists(bags, "weights")) == ([[1, 0], [], []], [[2, 5], [], []])
    assert ol.lookup(np.eye(2, dtype=np.float32), bags, combiner="sum").tolist()[0] == [5, 2]


def test_sequences_shared_tables_and_numbers():
    table = {"seen": [[4, 3, 2], [1]], "item": [2, None], "v": [[1, 3], None]}
    shared = Shared([Sequence(Identity("seen", 5), 2), Identity("item", 5)])
    assert (shared.name, shared.buckets) == ("item_seen_shared_embedding", 5)
    ids = {key: lists(bags) for key, bags in shared.encode(table).items()}
    assert list(ids.items()) == [("seen", [[4, 3], [1]]), ("item", [[2], []])]
    numeric = Numeric("v", width=2, default=-1, normalizer=lambda x: x / 2)
    assert numeric.encode(table).tolist() == [[0.5, 1.5], [-0.5, -0.5]]
    assert lists(Bucketized("v", [2]).encode(table)) == [[0, 1], []]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Hashed("iten", 5).encode({"item": [1]}), "Did you mean 'item'"),
        (lambda: Hashed("x", 5).encode({"x": [0.5]}), "no exact integer"),
        (lambda: Hashed("x", 5).encode({"x": [2.0**60]}), "no exact integer"),
        (lambda: Vocabulary("x", "words.txt"), "from_file"),
        (lambda: Weighted(Identity("x", 5), "w").encode({"x": [[1, 2]], "w": [1]}), "Row 0 has 2"),
        (lambda: Sequence(Weighted(Identity("x", 5), "w"), 3), "without weights"),
        (lambda: Shared([Identity("a", 5), Identity("b", 6)]), "equal buckets"),
        (lambda: Numeric("x").encode({"x": [1, None]}), "missing in row 1"),
        (lambda: Numeric("x", width=2).encode({"x": [[1, 2], [3]]}), "1 numbers in row 1"),
        (lambda: Bucketized("x", [float("nan")]), "rising"),
        (lambda: Crossed(["x"] * 3, 5).encode({"x": [list(range(1000))]}), "over the limit"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
