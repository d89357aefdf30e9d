"""Runs the command in real processes."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

OARLOCK = [sys.executable, "-m", "oarlock"]


@contextlib.contextmanager
def started(*arguments, cwd, prefix=()):
    """The running command, which is killed at the end of the block."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(_paths())}
    process = subprocess.Popen(
        [*prefix, *OARLOCK, *map(str, arguments)],
        cwd=cwd,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    with process:
        try:
            yield process
        finally:
            process.kill()


def finished(process, status=0):
    out, err = process.communicate(timeout=150)
    assert process.returncode == status, out + err
    return out, err


def run(*arguments, cwd, status=0):
    with started(*arguments, cwd=cwd) as process:
        output = finished(process, status)
    assert not working_in(cwd)
    return output


def launch(code, *flags, cwd, status=0):
    (cwd / "script.py").write_text(textwrap.dedent(code))
    return run("launch", "--processes=2", *flags, "script.py", cwd=cwd, status=status)


def working_in(folder):
    return [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(folder)]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def _paths():
    return [str(Path(__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
