"""Holds pyproject.toml's dependencies to what the source imports."""

import ast
import functools
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "src" / "oarlock"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

#: The distributions whose module is not their own name with underscores.
MODULES = {
    "grpcio": "grpc",
    "protobuf": "google",
    "pyfarmhash": "farmhash",
    "scikit-learn": "sklearn",
}
#: What the source needs without importing it: jax.export and uvicorn do that.
LOADED_BY_OTHERS = {"flatbuffers", "uvloop"}
#: For each extra that the source imports, the only files that may do so.
FILES_OF_EXTRA = {
    "sklearn": ("fitting/estimators.py",),
    "testing": ("testing/", "_compat/pytest_internals.py"),
}


def modules_of(requirements):
    names = [Requirement(text).name for text in requirements]
    return {MODULES.get(name, name.replace("-", "_")) for name in names}


@functools.cache
def outside_imports():
    """Each pair of a source file and a third-party module that it imports, wherever it does."""
    pairs = set()
    for path in SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            names = []
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                names = [node.module]
            modules = {name.partition(".")[0] for name in names}
            for module in modules - sys.stdlib_module_names - {"oarlock"}:
                pairs.add((path.relative_to(SOURCE).as_posix(), module))
    return pairs


def test_all_that_is_imported_is_declared():
    required = modules_of(PROJECT["dependencies"])
    undeclared = {(file, module) for file, module in outside_imports() if module not in required}
    for extra, files in FILES_OF_EXTRA.items():
        optional = modules_of(PROJECT["optional-dependencies"][extra])
        undeclared -= {(f, m) for f, m in undeclared if m in optional and f.startswith(files)}
    assert not undeclared


def test_all_that_is_required_is_used():
    imported = {module for _, module in outside_imports()}
    assert modules_of(PROJECT["dependencies"]) - imported == LOADED_BY_OTHERS


def test_only_the_estimators_need_scikit_learn():
    program = """
import sys
sys.modules["sklearn"] = None  # as if it were not installed
import oarlock
from oarlock import *
print(fit.__name__, "Classifier" in dir(oarlock))
oarlock.Classifier
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "fit False\n"
    assert result.stderr.endswith('To install it, run: pip install "scikit-learn>=1.6"\n')
