"""The description of a state that checkpoints use, and its check that a save fits."""

import jax
import pytest
from jax.sharding import NamedSharding

import oarlock as ol
from oarlock.cost import host
from oarlock.embedding import planner, stored
from tests.embedding.helpers import SHARDINGS
from tests.training.models import mesh_of

pytestmark = pytest.mark.backends("cpu")

#: Weights and an accumulator of 1,000,000 rows x 64.
TABLE_BYTES = 512 * 10**6
DENSE_BYTES = 10**6


@pytest.mark.parametrize(("sharding", "devices"), [(None, 1), *((name, 2) for name in SHARDINGS)])
def test_a_job_that_fits_but_not_beside_a_save_is_refused(backend, monkeypatch, sharding, devices):
    table = ol.Table("t", 10**6, 64, ol.optim.Adagrad(0.1), sharding=sharding)
    embedding = ol.Embedding(ol.Feature(table), mesh_of(devices))
    replicated = NamedSharding(embedding.mesh, jax.P())
    # Every device reserves a whole table's room, and only replicas share their copy.
    held, copied = {"replicated": (2, 1), "table": (2, 2)}.get(sharding, (1, 1))
    # A save copies 128 MiB or an eighth of that, and has 65 bits for each row of both arrays.
    rows = 10**6 * (2 if sharding in ("table", "columns") else 1)
    extra = max(2**27, (copied * TABLE_BYTES + DENSE_BYTES) // 8) + 2 * 65 * rows // 8 + 9
    needed = held * TABLE_BYTES + DENSE_BYTES + extra

    monkeypatch.setattr(host, "memory_bytes", lambda with_swap: needed)
    stored.describe(embedding, replicated, saved_dense_bytes=DENSE_BYTES)
    monkeypatch.setattr(host, "memory_bytes", lambda with_swap: needed - 1)
    stored.describe(embedding, replicated)
    with pytest.raises(ValueError, match=r"To save a checkpoint.* of state.*without a folder"):
        stored.describe(embedding, replicated, saved_dense_bytes=DENSE_BYTES)


def test_on_an_accelerator_only_the_copy_is_on_the_host(backend, monkeypatch):
    monkeypatch.setattr(host, "memory_bytes", lambda with_swap: 10**9)
    planner.check_save_fits(0, 10**9)
    with pytest.raises(ValueError, match=r"needs 2.00 GB of host memory \(a copy .* has 1.00 GB"):
        planner.check_save_fits(0, 2 * 10**9)
