import json
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from oarlock.storage.batches import encode_batch, load_batch


class Pair(NamedTuple):
    left: np.ndarray
    right: None


def test_the_saved_batch_keeps_its_types_and_has_a_version(tmp_path):
    path, half = tmp_path / "batch.npz", np.ones(2, jnp.bfloat16)
    path.write_bytes(encode_batch({3: (half, [half > 0]), "pair": Pair(half, None)}))
    loaded = load_batch(path)
    jax.tree.map(
        lambda a, b: np.testing.assert_array_equal(a, b, strict=True),
        [loaded[3], loaded["pair"]],
        [(half, [half > 0]), {"left": half, "right": None}],
    )
    np.savez(path, header=json.dumps({"format_version": 2}))
    with pytest.raises(ValueError, match="format version 2"):
        load_batch(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="not a batch that a trainer has saved"):
        load_batch(path)


def test_a_batch_for_another_process_must_keep_its_structure():
    with pytest.raises(TypeError, match="plain dicts, tuples and lists"):
        encode_batch({"pair": Pair(np.ones(2), None)}, exactly=True)
