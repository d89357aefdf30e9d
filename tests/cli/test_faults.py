import pytest

from tests.cli import faults
from tests.processes import launch, run


def test_a_broken_run_ends_with_the_same_bits(folder, tmp_path):
    flags = "--label=clicked", "--out=run", f"--checkpoint-every={faults.EVERY}"
    arguments = "train", folder / "train.csv", *flags
    outcome = faults.broken(tmp_path, arguments, ["mid-save", "SIGTERM"], seed=1)
    assert outcome == faults.outcome(folder)


@pytest.mark.wide
def test_a_job_that_loses_a_process_ends_with_the_same_bits(tmp_path):
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    run(*faults.command(unbroken, processes=2), cwd=unbroken)
    outcome = faults.broken(broken, faults.command(broken, processes=2), ["one of two"], seed=1)
    assert outcome == faults.outcome(unbroken)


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
