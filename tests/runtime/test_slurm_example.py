"""The script's own logic, with stand-ins that act as Slurm's manual pages say."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.processes import wait_until

SCRIPT = Path(__file__).parents[2] / "examples/slurm.sh"
STAND_INS = {
    "srun": """
        trap 'sleep 0.1; echo saved >> log; exit 143' TERM
        echo "$2" >> log; echo $$ > step.partial; mv step.partial step
        while [ ! -e status ]; do sleep 0.02; done; exit "$(cat status)"
    """,
    "scancel": 'kill -"${1#--signal=}" "$(cat step)"',
    "scontrol": 'echo "$@" >> log',
}


@pytest.mark.parametrize(
    ("status", "log"),
    [(0, []), (2, []), (None, ["saved", "requeue 7"])],
    ids=["done", "error", "time"],
)
def test_the_job_is_requeued_only_at_its_time_limit_and_after_the_save(tmp_path, status, log):
    for name, code in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{code}")
        (tmp_path / name).chmod(0o700)
    if status is not None:
        (tmp_path / "status").write_text(str(status))
    slurm = {"SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "8"}
    environment = slurm | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    with subprocess.Popen(["bash", SCRIPT], cwd=tmp_path, env=environment) as job:
        if status is None:
            wait_until((tmp_path / "step").exists)
            job.send_signal(signal.SIGUSR1)
    assert job.returncode == (status or 0)
    assert (tmp_path / "log").read_text().splitlines() == ["--cpus-per-task=8", *log]
