"""The programs and commands in the docs of each release still run, read from its commit.

They need the repository's history and take minutes, so only `make test-all` runs them.
"""

import contextlib
import csv
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import oarlock as ol
from tests import processes
from tests.cli.clicks import write_clicks
from tests.profiler.jobs import stepping

pytestmark = pytest.mark.wide

ROOT = Path(__file__).parent.parent.parent
RELEASE = "8d8b5dd"
#: The pages with Python. The blocks of one page are one program.
PROGRAMS = ["data", "models", "optimizers", "planner", "profiler", "reader", "replicas"]
PROGRAMS += ["sharding", "tables", "tensorflow", "testing", "tracer", "trainer"]
#: The pages with commands, apart from those whose commands need a test of their own below.
COMMANDS = ["checkpoints", "command", "planner", "report", "serving"]
#: What stands in for the docs' object stores and placeholders, and for `make demo`.
STAND_INS = {
    "s3://logs/2026-*.parquet": "clicks*.csv",
    "s3://logs/new/": "new.csv",
    "s3://models/": "",
    "runs/flights flights.csv": "runs/clicks clicks.csv",
    "RUN": "runs/clicks",
    "PATH": "logs",
    "export run --out model [": "export runs/clicks --out model [",
    "train ...": "train clicks.csv --label clicked --out hosts",
    "[": "",
    "]...": "",
    "]": "",
}

#: The upgrade steps of CHANGELOG.md that a page's Python needs: the old text, and the new.
UPGRADES = {"tensorflow": ('estimator")', 'estimator", partition_strategy="div")')}


def released(path):
    command = ["git", "-C", ROOT, "show", f"{RELEASE}:{path}"]
    return subprocess.check_output(command, text=True)


def blocks(page, languages):
    text = released("README.md" if page == "README" else f"docs/{page}.md")
    return re.findall(rf"```(?:{languages})\n(.*?)```", text, re.DOTALL)


def commands(page, **stand_ins):
    """The arguments of each `oarlock` command on the page."""
    found = []
    for line in re.findall(r"^(?:\$ )?oarlock (.*)", "".join(blocks(page, "sh|console")), re.M):
        for old, new in (STAND_INS | stand_ins).items():
            line = line.replace(old, new)
        found.append(shlex.split(line, comments=True))
    assert found
    return found


def run_python(code, folder, *arguments, **variables):
    # The tracer reads a program's source, so it must be in a file.
    (folder / "program.py").write_text(code)
    command = [sys.executable, folder / "program.py", *arguments]
    return subprocess.check_output(command, cwd=ROOT, env=os.environ | variables, text=True)


@pytest.fixture(scope="module")
def yesterday(tmp_path_factory):
    folder = tmp_path_factory.mktemp("yesterday")
    write_clicks(folder / "old.csv", 600, seed=9)
    processes.run("train", "old.csv", "--label=clicked", "--out=run", cwd=folder)
    return folder / "run"


@pytest.fixture
def files(yesterday, tmp_path, monkeypatch):
    """The working folder has the files and the runs that the commands name."""
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["clicks", "test", "new", "today"]):
        write_clicks(tmp_path / f"{name}.csv", 600, seed)
    for name in "yesterday", "runs/clicks":
        shutil.copytree(yesterday, name)
    job, hardware = blocks("planner", "toml")
    Path("job.toml").write_text(job)
    Path("hardware.toml").write_text(hardware)


def test_no_page_with_code_is_left_out():
    def pages_with(pattern):
        command = ["git", "-C", ROOT, "grep", "-lE", pattern, RELEASE, "--", "docs", "README.md"]
        lines = subprocess.check_output(command, text=True).splitlines()
        return {Path(line.partition(":")[2]).stem for line in lines}

    assert pages_with("^```python") == {"README", *PROGRAMS}
    assert pages_with(r"^(\$ )?oarlock ") == {"README", "processes", "profiler", *COMMANDS}


def test_no_public_name_or_flag_has_gone():
    now = (ROOT / "tests/surface.txt").read_text().splitlines()
    gone = set(released("tests/surface.txt").splitlines()) - set(now)
    # The flag can now be repeated, which changes its line.
    assert gone == {"oarlock train --label VALUE = None"}


@pytest.mark.parametrize("page", ["README", *PROGRAMS])
def test_the_python_of_a_page_runs(page, tmp_path):
    code = "\n".join([*blocks(page, "python"), "print('done')"])
    if page in UPGRADES:
        code = code.replace(*UPGRADES[page])
    assert run_python(code, tmp_path).endswith("done\n")


@pytest.mark.parametrize("name", ["no_tables", "two_tower"])
def test_an_example_learns(name, tmp_path):
    output = run_python(released(f"examples/{name}.py"), tmp_path, tmp_path / "run")
    assert float(output.split()[-1]) > 0.95


def test_the_tracers_variable_traces_an_example(tmp_path):
    (setting,) = re.findall(r'OARLOCK_TRACE="(.*)"', "".join(blocks("tracer", "sh")))
    run_python(released("examples/no_tables.py"), tmp_path, tmp_path / "run", OARLOCK_TRACE=setting)
    assert (tmp_path / "run/trace/trace.jsonl").read_text()


@pytest.mark.parametrize("page", ["README", *COMMANDS])
def test_the_commands_of_a_page_run(page, files, oarlock):
    for arguments in commands(page):
        oarlock(*arguments)


def test_a_hardware_file_is_read(files, oarlock):
    assert "batch 65,536" in oarlock("plan", "job.toml", "--hardware", "hardware.toml").out


def test_declared_features_train(tmp_path, monkeypatch, oarlock):
    monkeypatch.chdir(tmp_path)
    Path("config.toml").write_text(*blocks("data", "toml"))
    Path("items.txt").write_text("i0\ni1\ni2\n")
    with open("rows.csv", "w") as file:
        rows = [(n % 5 % 2, f"i{n % 5}", f"i{n % 3}|i4", f"s{n % 7}", n % 80) for n in range(400)]
        csv.writer(file).writerows([("clicked", "item", "seen", "shop", "age"), *rows])
    oarlock("train", "rows.csv", "--label=clicked", "--config=config.toml", "--out=run")


def test_the_commands_for_several_processes_run(files, tmp_path):
    Path("script.py").write_text("import sys\nassert sys.argv[1:] == ['--your-flag']\n")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    train, launch, *on_each_host = commands("processes", **{"host0:7000": address})
    for arguments in train, launch:
        with processes.started(*arguments, cwd=tmp_path) as process:
            processes.finished(process)
    with contextlib.ExitStack() as stack:
        hosts = [stack.enter_context(processes.started(*a, cwd=tmp_path)) for a in on_each_host]
        for host in hosts:
            processes.finished(host)


def test_the_profilers_commands_run(tmp_path, monkeypatch, oarlock):
    monkeypatch.chdir(tmp_path)
    with ol.profiler.start_server(0) as server, stepping():
        stand_ins = {
            "monitor": "monitor --samples 1",
            "localhost:9012": server.address,
            "localhost:9013": "",
            "op|line|framework|category|program": " --by ".join(
                ["op", "line", "framework", "category", "program"]
            ),
        }
        for arguments in commands("profiler", **stand_ins):
            oarlock(*arguments)
