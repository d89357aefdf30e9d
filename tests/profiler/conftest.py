"""Fixtures for all tests of the profiler."""

import pytest

from tests.profiler.traces import STEPS, write


@pytest.fixture
def steps(tmp_path):
    return write(tmp_path / "steps.xplane.pb", STEPS)
