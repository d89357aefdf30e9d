import base64
import struct
from pathlib import Path

import numpy as np
import pytest

from oarlock.data.sources import ReadHints
from oarlock.data.sources._tfrecord import TfRecordSource
from oarlock.data.tfrecord import checksum
from tests.data.tables import framed, read
from tests.oracle import recorded

REFERENCE = Path(__file__).parents[1] / "reference"
RECORDED = recorded("examples")
PLAIN = (REFERENCE / "examples.tfrecord").read_bytes()


@pytest.mark.parametrize("name", RECORDED["files"])
def test_records_hold_what_tensorflow_wrote(name):
    source = TfRecordSource(name, REFERENCE / name, ReadHints())
    for (_, found), row in zip(source._records(), RECORDED["rows"], strict=True):
        assert found.keys() == row["features"].keys()
        for key, feature in row["features"].items():
            assert found[key].bytes.value == [
                *(text.encode() for text in feature.get("bytes", [])),
                *map(base64.b64decode, feature.get("bytes_base64", [])),
            ]
            assert found[key].int64.value == feature.get("int64", [])
            assert found[key].float.value == np.float32(feature.get("float", [])).tolist()


def test_columns_hold_what_tensorflow_parses():
    columns, defaults = read(REFERENCE / "examples.tfrecord"), RECORDED["parse_defaults"]
    for key, rows in RECORDED["parsed"].items():
        for text, expected in zip(columns[key], rows, strict=True):
            items = [] if text is None else text.split("|")
            if key in defaults:
                assert type(expected)(text or defaults[key]) == expected
            elif key == "tags":
                assert items == [tag.replace("e\u0301", "\u00e9") for tag in expected if tag]
            else:
                assert list(map(float if key == "scores" else int, items)) == expected


@pytest.mark.parametrize("case", RECORDED["damaged_plain_file"], ids=str)
def test_damage_is_placed(tmp_path, case):
    data = bytearray(PLAIN[: case.get("truncate_to")])
    if "flip_lowest_bit_at" in case:
        data[case["flip_lowest_bit_at"]] ^= 1
    if len(data) == 274:
        assert len(read(tmp_path / "t.tfrecord", data)["user"]) == 1
        return
    # TensorFlow takes a file that ends within a record's header for a whole one. We do not.
    with pytest.raises(
        ValueError, match=r"t\.tfrecord at record 2, byte 274: .*(cut off|checksum)"
    ):
        read(tmp_path / "t.tfrecord", data)


def test_a_huge_length_is_refused_before_it_is_read(tmp_path):
    length = struct.pack("<Q", 2**60)
    with pytest.raises(ValueError, match="over the limit"):
        read(tmp_path / "t.tfrecord", length + struct.pack("<I", checksum(length)))


def test_fuzzing_gives_clear_errors_only(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "t.tfrecord"
    payloads = [base64.b64decode(row["serialized_base64"]) for row in RECORDED["rows"]]
    zipped, whole = (REFERENCE / "examples.tfrecord.gz").read_bytes(), read(path, PLAIN)

    def mutated(data):
        data, at = bytearray(data), rng.integers(len(data))
        data[at : at + rng.choice([0, 1, 1, 8, 10_000])] = rng.bytes(rng.choice([0, 1, 1, 8]))
        return bytes(data)

    refused = 0
    for turn in range(450):
        # A third has sound checksums around damaged contents, so as to reach the parser.
        is_framed = turn % 3 == 2
        data = mutated([PLAIN, zipped, payloads[turn % 5]][turn % 3])
        try:
            found = read(path, framed(data) if is_framed else data)
        except ValueError as error:
            assert str(path) in str(error) and "\n" not in str(error)
            refused += 1
        else:
            assert is_framed or all(
                cells == whole[key][: len(cells)] for key, cells in found.items()
            )
    assert 300 < refused < 450
