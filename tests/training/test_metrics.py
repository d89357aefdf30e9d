import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oarlock.training._metrics import auc, summarize


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5)), max_size=40))
def test_auc_counts_every_pair(rows):
    labels, scores = map(np.array, zip((True, 2), (False, 3), *rows, strict=True))
    differences = scores[labels][:, None] - scores[~labels]
    assert auc(labels, scores) == pytest.approx(np.mean((np.sign(differences) + 1) / 2), abs=1e-15)


def test_confident_mistakes_cost_their_exact_loss():
    metrics = summarize(np.array([True, False, False]), np.float32([-200, 0, -200]))
    assert metrics["log_loss"] == pytest.approx((200 + np.log(2)) / 3)
    assert metrics["accuracy"] == pytest.approx(2 / 3)
