import numpy as np
import pytest

import oarlock as ol
from oarlock.fitting.config import Config
from oarlock.models.schema import DeclaredFeature
from tests.data.tables import cells

RAW = {"tags": [["a", "b"], [], ["z"]], "n": [[7], [-3], []], "x": [[0.5, 2], [], [9]]}
CHUNK = {name: cells("|".join(map(str, row)) or None for row in rows) for name, rows in RAW.items()}
C = ol.columns


def declared(tmp_path, text):
    (tmp_path / "words.txt").write_text("b\na\n")
    (tmp_path / "c.toml").write_text(f"features = [{{{text}}}]")
    return DeclaredFeature.fit(Config.load(tmp_path / "c.toml").features[0].resolved(str), CHUNK)


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("kind = 'hashed', key = 'n', buckets = 99", C.Hashed("n", 99)),
        (
            "kind = 'vocabulary', key = 'tags', file = 'words.txt', oov_buckets = 5",
            C.Vocabulary("tags", ["b", "a"], 5),
        ),
        ("kind = 'vocabulary', key = 'n', values = [1, 7]", C.Vocabulary("n", [1, 7])),
        ("kind = 'identity', key = 'n', buckets = 9, default = 2", C.Identity("n", 9, 2)),
        ("kind = 'bucketized', key = 'x', boundaries = [1, 2]", C.Bucketized("x", [1, 2])),
        (
            "kind = 'crossed', buckets = 999, keys = ['tags', "
            "{kind = 'identity', key = 'n', buckets = 9}]",
            C.Crossed(["tags", "n"], 999),
        ),
        (
            "kind = 'hashed', key = 'tags', buckets = 9, weights = 'x'",
            C.Weighted(C.Hashed("tags", 9), "x"),
        ),
        (
            "kind = 'hashed', key = 'tags', buckets = 9, max_length = 2",
            C.Sequence(C.Hashed("tags", 9), 2),
        ),
    ],
)
def test_a_declared_feature_has_the_ids_of_its_column(tmp_path, text, column):
    ids, weights = declared(tmp_path, text).encode(CHUNK)
    expected = column.encode(RAW)
    assert ids[weights != 0].tolist() == expected.values.tolist()
    assert (weights != 0).sum(1).tolist() == expected.lengths.tolist()
    if expected.weights is not None:
        np.testing.assert_allclose(weights, [[0.5 / 2**0.5, 2 / 2**0.5], [0, 0], [9, 0]], rtol=1e-6)


def test_a_history_that_is_too_long_keeps_its_newest_items(tmp_path):
    text = "kind = 'vocabulary', key = 'tags', values = ['a', 'b', 'z'], max_length = 1"
    ids, weights = declared(tmp_path, text).encode(CHUNK)
    assert ids[weights != 0].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kind = 'hashed', key = 'n'", "needs buckets and key.*check buckets"),
        ("kind = 'hashed', key = 'n', bucket = 3", "Did you mean 'buckets'"),
        ("kind = 'hash', key = 'n'", "'hashed', 'vocabulary'"),
        ("kind = 'vocabulary', key = 'n'", "either values or a file"),
        ("kind = 'crossed', buckets = 9, keys = ['n', {kind = 'identity'}]", "needs buckets and"),
        ("kind = 'identity', key = 'n', buckets = 9", "the id -3, outside its 9 buckets"),
        ("kind = 'identity', key = 'n', buckets = 9, default = 0.5", "must be an integer"),
        ("kind = 'identity', key = 'tags', buckets = 9", "'a', and its feature needs an integer"),
    ],
)
def test_a_bad_declaration_is_explained(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        declared(tmp_path, text)
