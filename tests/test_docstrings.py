"""Runs the examples in docstrings. Each brings its own imports, so that it can be pasted."""

import doctest
import importlib
from pathlib import Path

import pytest

import oarlock

SOURCE = Path(oarlock.__file__).parent
WITH_EXAMPLES = [
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(SOURCE.rglob("*.py"))
    if ">>> " in path.read_text()
]


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_examples_give_what_they_show(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    result = doctest.testmod(importlib.import_module(name), globs={}, optionflags=flags)
    assert result.attempted and not result.failed
