import pyarrow.csv
import pytest

from oarlock.cli import main
from tests.cli.clicks import write_clicks
from tests.processes import run


@pytest.fixture
def oarlock(capsys):
    def call(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        assert stop.value.code == status, output.err
        return output

    return call


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Holds train.csv, and `run` trained on it in another process, which printed log.txt."""
    folder = tmp_path_factory.mktemp("clicks")
    write_clicks(folder / "train.csv", 3001, seed=0)
    out, _ = run("train", "train.csv", "--label=clicked", "--out=run", cwd=folder)
    (folder / "log.txt").write_text(out)
    return folder


@pytest.fixture
def predict(oarlock, tmp_path):
    def call(model, *data):
        oarlock("predict", model, *data, "--out", tmp_path / "out.csv")
        return pyarrow.csv.read_csv(tmp_path / "out.csv")["prediction"].to_numpy()

    return call
