"""Runs the `*_cases.py` files in a network namespace, where no client can reach a real cloud."""

import os
import subprocess
import sys
from pathlib import Path

from tests import hosts

UNSHARE = ["unshare", "--map-root-user", "--net"]


def test_against_a_server_on_loopback(tmp_path):
    hosts.skip_unless_possible("--map-root-user")
    cases = sorted(Path(__file__).parent.glob("*_cases.py"))
    options = ["-q", "-p", "tests.stores.server", "-p", "no:cacheprovider", "--basetemp", tmp_path]
    # Neither this machine's keys nor its proxies have any business there.
    hidden = "AWS_", "FSSPEC_", "GOOGLE_"
    environment = {
        name: value
        for name, value in os.environ.items()
        if not (name.startswith(hidden) or name.lower().endswith("_proxy"))
    }
    done = subprocess.run(
        [*UNSHARE, sys.executable, "-m", "pytest", *options, *cases],
        cwd=Path(__file__).parents[2],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
