import dataclasses
import subprocess
import sys

import jax.numpy as jnp
import pytest

import oarlock as ol
from oarlock.cost.devices import for_device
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
        ("", "missing: flops_per_s, memory_bytes, memory_bytes_per_s"),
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


def test_virtual_devices_share_one_machine():
    embedding = ol.Embedding(ol.Feature(ol.Table("t", 10**8, 32, ol.optim.Adagrad(0.1))))
    machine = dataclasses.replace(CPU, memory_bytes=16 * 10**9)
    plan = embedding.plan(ol.cost.Traffic(batch_size=64), hardware=machine, devices=8)
    assert (plan.budget_bytes, plan.fits, plan.fewest_devices) == (2 * 10**9, False, None)


def test_named_hardware_needs_no_jax():
    code = """
import sys
import oarlock as ol
from oarlock.cost import comparison, devices, host, plans, rates, rules, traffic
print(ol.cost.hardware("h100").name, "jax" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.split() == ["h100", "False"]
