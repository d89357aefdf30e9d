import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
#: The Python blocks of each are one program. The tutorials have their own test.
WITH_EXAMPLES = [p for p in PAGES if "```python" in p.read_text() and p.parent.name != "tutorials"]


def run_python(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True).strip()


def test_the_command_and_the_plugin_load_nothing_heavy():
    code = "import sys, oarlock.cli, oarlock.testing._plugin; print(*sys.modules)"
    assert not {"jax", "numpy", "duckdb", "pyarrow"} & set(run_python(code).split())


def test_describing_tables_starts_no_backend():
    code = """
import sys, jax, oarlock as ol
ol.Embedding(ol.Feature(ol.Table("t", 5, 2, ol.optim.Adagrad(0.1))))
jax.config.update("jax_num_cpu_devices", 3)  # refused once a backend has started
print(len(jax.devices("cpu")), "duckdb" in sys.modules)
"""
    assert run_python(code) == "3 False"


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_in_the_docs_run(page, tmp_path, monkeypatch):
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    # These set JAX up, define tests, or read the project's own files.
    if re.search("jax.config|pytest|tests/", code):
        assert run_python(f"{code}\nprint('done')").endswith("done")
        return
    # The others share this process's imports and programs. The tracer reads their source.
    (tmp_path / "example.py").write_text(code)
    monkeypatch.chdir(tmp_path)
    with jax.numpy_rank_promotion("allow"):
        runpy.run_path(str(tmp_path / "example.py"), run_name="__main__")


@pytest.mark.optimised
@pytest.mark.parametrize("name", ["no_tables.py", "two_tower.py", "sasrec.py"])
def test_examples_learn(name, tmp_path):
    if name != "no_tables.py":
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    output = subprocess.check_output(
        [sys.executable, ROOT / "examples" / name, tmp_path], text=True
    )
    assert float(output.split()[-1]) > 0.95
