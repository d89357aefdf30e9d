import json

import numpy as np

from oarlock.cost import host
from oarlock.cost.devices import _calibration, _local, _probes, matrix_rate
from oarlock.cost.estimator import Traced, analyse
from oarlock.cost.rates import unit_seconds
from tests.cost.helpers import CPU


def test_calibration_finds_the_prices_of_a_made_up_machine():
    rng = np.random.default_rng(0)
    true = {name: price * 2 ** rng.uniform(0.5, 2) for name, price in unit_seconds(CPU).items()}
    usages = [analyse(Traced(fn, args, ()), CPU).usage for fn, args in _probes.cpu_probes()]

    def times(prices):
        return np.array([sum(prices[name] * n for name, n in used.items()) for used in usages])

    assert {name for used in usages for name, n in used.items() if n > 0} == true.keys()
    found = _calibration.fit_prices(CPU, map(_calibration.Timing, usages, times(true)))
    np.testing.assert_allclose(times(found), times(true), rtol=0.15)


def test_local_is_calibrated_once_unless_the_machine_was_busy(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    prices = iter([1e-11, 2e-11, 4e-11, 8e-11])
    monkeypatch.setattr(
        _calibration, "calibrate", lambda _: {**CPU.unit_seconds, "matmul": next(prices)}
    )

    def gflops(free):
        monkeypatch.setattr(host, "free_share", lambda: free)
        return round(matrix_rate(_local.local_hardware.__wrapped__(), "float32") / 1e9)

    assert [gflops(free) for free in (0.4, 0.5, 0.95, 1, 0.3)] == [100, 100, 50, 50, 50]
    (file,) = (tmp_path / "oarlock").iterdir()
    assert json.loads(file.read_text())["version"] == 1
    file.write_text(file.read_text()[:40])
    assert gflops(1) == 25
