import dataclasses
import json
from collections import Counter

import jax.numpy as jnp
import numpy as np
import pytest

import oarlock as ol
from oarlock.cost import _calibrate, _local, host
from oarlock.cost.devices import for_device
from oarlock.cost.estimator import Traced, analyse
from oarlock.cost.rates import unit_seconds
from tests.cost.helpers import CPU, floats

FILE = "flops_per_s = 1e12\nmemory_bytes = 8e9\nmemory_bytes_per_s = 1e11\n"


@pytest.mark.parametrize(
    ("name", "reported", "figures"),
    [
        ("TPU-v4", "TPU v4", (275, 32, 1200)),
        ("v5e", "TPU v5 lite", (197, 16, 819)),
        ("tpu_v5p", "TPU v5", (459, 95, 2765)),
        ("tpu-v6e", "TPU v6 Lite", (918, 32, 1638)),
        ("a100", "NVIDIA A100-SXM4-80GB", (312, 80, 2039)),
        ("H100", "NVIDIA H100 80GB HBM3", (989, 80, 3350)),
        ("h200", "NVIDIA H200", (989, 141, 4800)),
    ],
)
def test_the_published_figures(name, reported, figures):
    chip = ol.cost.hardware(name)
    assert (
        chip.flops_per_s / 1e12,
        chip.memory_bytes / 1e9,
        chip.memory_bytes_per_s / 1e9,
    ) == figures
    assert for_device(reported) is chip


def test_a_users_file(tmp_path):
    (path := tmp_path / "mine.toml").write_text(FILE)
    cost = ol.cost.estimate(jnp.matmul, floats(4096, 4096), floats(4096, 4096), hardware=path)
    assert cost.hardware.name == "mine"
    assert cost.time_s == pytest.approx(2 * 4096**3 / 1e12, rel=0.01)
    embedding = ol.Embedding(ol.Feature(ol.Table("t", 100, 8, None)))
    with pytest.raises(ValueError, match="'mine' needs link_bytes_per_s for several devices"):
        embedding.plan(ol.cost.Traffic(batch_size=8), hardware=path, devices=2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "It must give flops_per_s, memory_bytes, memory_bytes_per_s"),
        (FILE + "link_byte_per_s = 1", "Did you mean 'link_bytes_per_s'"),
        (FILE.replace("8e9", "0"), "memory_bytes must be between 1"),
        (FILE.replace("1e12", "nan"), "flops_per_s must be between 1"),
        (FILE.replace("1e11", "'fast'"), "memory_bytes_per_s must be a number"),
        (FILE + "platform = 'fpga'", "platform must be one of"),
        (FILE + "[unit_seconds]\nmatmull = 1e-12", "Did you mean 'matmul'"),
        (FILE + "version = 2", "format version 2"),
        (FILE + "[", "line|end of document"),
    ],
)
def test_a_wrong_file_is_refused(tmp_path, text, message):
    (path := tmp_path / "mine.toml").write_text(text)
    with pytest.raises(ValueError, match=f"mine.toml: .*({message})"):
        ol.cost.hardware(path)


def test_calibration_finds_the_prices_of_a_made_up_machine():
    rng = np.random.default_rng(0)
    true = {name: price * 2 ** rng.uniform(0.5, 2) for name, price in unit_seconds(CPU).items()}
    usages = [analyse(Traced(fn, args, ()), CPU)[1] for fn, *args in _calibrate._probes()]

    def times(prices):
        return np.array([sum(prices[name] * n for name, n in used.items()) for used in usages])

    assert sum(usages, Counter()).keys() == true.keys()
    found = _calibrate.fitted(CPU, zip(usages, times(true), strict=True))
    np.testing.assert_allclose(times(found), times(true), rtol=0.15)


def test_local_is_calibrated_once_unless_the_machine_was_busy(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    prices = iter([1e-11, 2e-11, 4e-11, 8e-11])
    monkeypatch.setattr(
        _calibrate, "calibrate", lambda _: {**CPU.unit_seconds, "matmul": next(prices)}
    )

    def gflops(free):
        monkeypatch.setattr(host, "free_share", lambda: free)
        return round(_local.local.__wrapped__()._matrix_rate("float32") / 1e9)

    assert [gflops(free) for free in (0.4, 0.5, 0.95, 1, 0.3)] == [100, 100, 50, 50, 50]
    (file,) = (tmp_path / "oarlock").iterdir()
    assert json.loads(file.read_text())["version"] == 1
    file.write_text(file.read_text()[:40])
    assert gflops(1) == 25


def test_virtual_devices_share_one_machine():
    embedding = ol.Embedding(ol.Feature(ol.Table("t", 10**8, 32, ol.optim.Adagrad(0.1))))
    machine = dataclasses.replace(CPU, memory_bytes=16 * 10**9)
    plan = embedding.plan(ol.cost.Traffic(batch_size=64), hardware=machine, devices=8)
    assert (plan.budget_bytes, plan.fits, plan.fewest_devices) == (2 * 10**9, False, None)


@pytest.mark.parametrize(
    ("groups", "file"),
    [("0::/a/b", "a/memory.max"), ("4:cpu,memory:/a", "cpu,memory/a/memory.limit_in_bytes")],
)
def test_a_containers_limit_counts(monkeypatch, tmp_path, groups, file):
    for name, text in {"proc/self/cgroup": groups, f"sys/fs/cgroup/{file}": "1000000"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "proc/meminfo").write_text("SwapTotal: 2 kB")
    monkeypatch.setattr(host, "_ROOT", tmp_path)
    assert (host.memory_bytes(), host.memory_bytes(with_swap=True)) == (10**6, 10**6 + 2048)
