import pytest

from tests.cli import faults
from tests.processes import launch


@pytest.mark.parametrize(
    "kinds",
    [["mid-save", "SIGTERM"], pytest.param(["one of two"], marks=pytest.mark.wide)],
    ids=", ".join,
)
def test_a_broken_run_ends_with_the_same_bits(tmp_path, kinds):
    expected = faults.unbroken(tmp_path / "unbroken", faults.KINDS[kinds[0]])
    assert faults.broken(tmp_path / "broken", kinds, seed=1) == expected


def test_a_stuck_process_is_named_and_the_job_restarts_until_a_signal_stops_it(tmp_path):
    code = """
    import os, signal, threading, time, jax
    from tests.training.models import *

    trainer = line(mesh=Mesh(jax.devices(), "x"), folder="run", steps_per_loop=1, save_every=2)
    first_step, is_saved = trainer.step, threading.Event()

    def after_loop(trainer, record):
        if jax.process_index() == 1 and trainer.step == 3 and not first_step:
            is_saved.wait()
            time.sleep(600)
        if jax.process_index() == 1 and trainer.step == 5:
            print("resumed at", first_step, flush=True)
            os.kill(os.getpid(), signal.SIGTERM)

    watch = hook(after_loop=after_loop, after_save=lambda step, path: is_saved.set())
    trainer.train(line_batches([4] * 50), epochs=1, hooks=[watch])
    """
    out, err = launch(code, "--stall-limit=10", cwd=tmp_path, status=143)
    assert out == "resumed at 2\n"
    assert err.splitlines() == [
        "Process 1 is stuck after step 3: no progress for 10 s (--stall-limit). "
        "Restarting from the last checkpoint (1 of 3).",
        "Stopped by SIGTERM at step 5. It is saved in run; run the same command again to resume.",
    ]
