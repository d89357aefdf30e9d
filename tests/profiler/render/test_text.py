"""The report that the command prints."""

import json
import subprocess
import sys

from tests.profiler.traces import STEPS, command, complete, write, write_chrome


def test_the_report_as_json_and_as_text(steps, capsys):
    status, out, _ = command(capsys, "report", steps, "--json")
    report = json.loads(out)
    assert (status, report["version"], report["total_self_time_us"]) == (0, 1, 100)
    assert (
        report["ops"][0].items() >= {"name": "dot.1", "program_id": "1", "occurrences": 2}.items()
    )
    assert report["ops"][0]["bytes_accessed"] is None
    views = [word for view in ("op", "category", "program", "framework") for word in ("--by", view)]
    out = command(capsys, "report", steps, *views)[1]
    assert out.splitlines()[3].split()[-3:] == ["G", "unknown", "unknown"]
    assert "\n  mlp " in out and out.splitlines()[-1].startswith("3. 12.5%")


def test_names_cannot_drive_the_terminal(tmp_path, capsys):
    path = write_chrome(tmp_path / "a.json", [complete("\x1b[2J\n\ud800", 0, 1)])
    page = tmp_path / "a.html"
    for arguments in (
        ("report", path, "--html", page),
        ("diff", path, write(path.with_name("b"), STEPS)),
    ):
        out = command(capsys, *arguments)[1]
        assert r"\x1b[2J\n" in out and "\x1b" not in out


def test_a_report_imports_neither_jax_nor_grpc(steps):
    code = (
        "import sys, atexit, oarlock.cli\n"
        "atexit.register(lambda: print({'jax', 'grpc'} & set(sys.modules)))\n"
        "oarlock.cli.main(['profile', 'report', *sys.argv[1:]])"
    )
    options = "--hardware", "h100", "--html", steps.with_suffix(".html")
    out = subprocess.check_output([sys.executable, "-c", code, steps, *options], text=True)
    assert out.endswith("set()\n")


def test_bad_paths_and_options(steps, capsys, monkeypatch):
    (empty := steps.parent / "empty").mkdir()
    for arguments, message in [
        ([steps.parent / "missing"], "no file or folder"),
        ([empty], "has no profile"),
        ([steps, "--by", "file"], "'line'"),
        ([steps, "--hardware", "h1000"], "tpu-v5e"),
        ([steps, "--html", steps], "is the profile itself"),
        ([steps.parent, "--chrome-trace", steps], "is the profile itself"),
    ]:
        status, _, error = command(capsys, "report", *arguments)
        assert status == 2 and message in error
    monkeypatch.setattr("oarlock.profiler.formats.files.MAX_FILE_BYTES", 100)
    assert "the limit" in command(capsys, "report", steps)[2]
