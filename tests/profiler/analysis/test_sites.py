"""How operations are named."""

import pytest

from oarlock.profiler.analysis.sites import innermost_user_line


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["/env/lib/python3.11/site-packages/flax/linear.py", "/home/a/oarlock/model.py"], 1),
        (["/src/oarlock/embedding/_engine.py", "/src/oarlock/training/_steps.py", "/a.py"], 1),
        (["/site-packages/optax/a.py", "/site-packages/oarlock/models/_deepfm.py", "/a.py"], 1),
        (["/site-packages/optax/a.py", "<frozen runpy>"], 0),
        (["/site-packages/optax/a.py", "<stdin>"], 1),
    ],
)
def test_the_line_is_the_innermost_outside_libraries(files, expected):
    assert innermost_user_line([f"{file}:1" for file in files]) == f"{files[expected]}:1"
