"""A resumed run takes its encoded rows from its folder, and does without them if it must."""

import errno
import shutil

import numpy as np
import pytest

from oarlock.data.scratch import ScratchFile
from oarlock.fitting import run
from oarlock.fitting.config import Config
from oarlock.fitting.run_folder import RunFolder
from tests.cli.clicks import dated_clicks
from tests.training.models import hook, mesh_of

TABLE = dated_clicks(1500, range(10))


def train(folder, observer=None):
    config = Config.of(None, label="clicked", model="linear", epochs=2, crosses=False)
    result = run.train_run(TABLE, None, folder, config, mesh_of(1), "2", observer)
    assert not (folder / "encoded").exists()
    return result, RunFolder(folder).model().predict(TABLE).tolist()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The folder of a run that was cut off, and the result of one that was not."""
    folder = tmp_path_factory.mktemp("saved")

    def interrupt(trainer, record):
        if trainer.step >= 4:
            raise KeyboardInterrupt

    observer = run.Observer()
    observer.started = lambda *_: [hook(after_loop=interrupt)]
    with pytest.raises(KeyboardInterrupt):
        train(folder / "cut", observer)
    return folder / "cut", train(folder / "unbroken")


def test_a_resumed_run_encodes_nothing_and_ends_the_same(runs, tmp_path, monkeypatch):
    monkeypatch.delattr(run, "prepare_job")
    assert train(shutil.copytree(runs[0], tmp_path / "run")) == runs[1]


def test_damaged_rows_are_encoded_again_even_if_there_is_no_room_to_keep_them(
    runs, tmp_path, monkeypatch
):
    def fill_disk(self, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(ScratchFile, "copy_to", fill_disk)
    rows = shutil.copytree(runs[0], tmp_path / "run") / "encoded/rows.bin"
    rows.write_bytes(bytes(rows.stat().st_size))
    assert train(tmp_path / "run") == runs[1]


def test_a_full_temporary_folder_is_named_with_the_way_out(monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", lambda prefix: open("/dev/full", "wb"))  # noqa: SIM115
    file = ScratchFile()
    with pytest.raises(OSError, match=r"No space left.*set TMPDIR"):
        file.append(np.zeros(9, np.uint8))
    file.close()
