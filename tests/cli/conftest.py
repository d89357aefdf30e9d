import pyarrow.csv
import pytest

from tests.cli.clicks import write_clicks
from tests.processes import run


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
