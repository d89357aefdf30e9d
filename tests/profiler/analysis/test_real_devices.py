"""Profiles from accelerators, against XProf's reading of them."""

import collections
import functools
import gzip
import itertools
import json
import re

import pytest

import oarlock as ol
from tests.profiler.traces import assert_nested

WITH_HLO = "tpu_v6e_inference", "gpu_mi300_jax_conv_8dev", "gpu_mi300_jax_attention"


@pytest.fixture(scope="module")
def read(public_data):
    return functools.cache(lambda name: ol.profiler.read(public_data / "traces" / name))


def reference(public_data, name):
    return json.loads((public_data / "traces" / f"{name}.reference.json").read_text())


@pytest.mark.parametrize("name", WITH_HLO)
def test_the_total_and_the_top_ten_are_xprofs(read, public_data, name):
    profile, expected = read(f"{name}.xplane.pb"), reference(public_data, name)["hlo_stats"]
    assert profile.total_self_time_us == pytest.approx(expected["total_us"], rel=1e-6)
    assert len(profile.ops) == expected["rows"]
    for op, row in zip(profile.ops, expected["top10"], strict=False):
        assert (op.name, op.program_id) == (row["name"], row["program_id"])
        assert op.occurrences == row["occurrences"]
        assert op.self_time_us == pytest.approx(row["self_time_us"], rel=1e-3)
    assert all(op.source for op in profile.ops[:4])


def test_without_hlo_the_operations_are_kernels(read, public_data):
    profile = read("gpu_v100_tf.xplane.pb")
    expected = reference(public_data, "gpu_v100_tf")["kernel_stats"]
    assert profile.total_self_time_us == pytest.approx(expected["total_us"], rel=1e-6)
    # XProf has a row for each launch shape of a kernel, and the reference lacks the last five.
    times = collections.Counter()
    for row in expected["top10"]:
        times[row["name"]] += row["self_time_us"]
    top = {op.name: op.self_time_us for op in profile.ops[: len(times)]}
    assert top == pytest.approx(dict(times), rel=0.01)
    assert {op.flops for op in profile.ops} == {None}
    assert profile.framework_ops[0].name.startswith("replica_")


@pytest.mark.parametrize("suffix", ["xplane.pb", "converted.trace.json.gz"])
def test_xprofs_idle_time_is_our_idle_time_and_copies(read, public_data, suffix):
    expected = reference(public_data, "gpu_mi300_jax_attention")
    copy_stream = expected["raw_device_lines"]["/device:GPU:0"]["Stream #17(Kernel)"]
    breakdown = read(f"gpu_mi300_jax_attention.{suffix}").breakdown
    assert breakdown.copies_us == pytest.approx(copy_stream["total_us"])
    xprofs_idle_us = expected["framework_op_stats_device"]["idle_us"]
    assert breakdown.idle_us + breakdown.copies_us == pytest.approx(xprofs_idle_us)


@pytest.mark.parametrize("name", ["kineto_a100_alexnet.json.gz", "kineto_a100_embeddings.json.gz"])
def test_pytorch_copies_against_a_sweep_over_the_events(read, public_data, name):
    changes = []
    trace = json.loads(gzip.decompress((public_data / "traces" / name).read_bytes()))
    for event in trace["traceEvents"]:
        if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"):
            kind = "kernel" if event["cat"] == "kernel" else "copy"
            changes += [(event["ts"], kind, 1), (event["ts"] + event["dur"], kind, -1)]
    running, only_copying_us = collections.Counter(), 0
    for (time, kind, change), (next_time, _, _) in itertools.pairwise(sorted(changes)):
        running[kind] += change
        if running["copy"] > 0 and running["kernel"] == 0:
            only_copying_us += next_time - time
    assert read(name).breakdown.copies_us == only_copying_us > 40_000


@pytest.mark.parametrize("name", ["gpu_v100_tf.xplane.pb", "gpu_mi300_jax_conv_8dev.xplane.pb"])
def test_copies_are_in_the_breakdown_but_not_among_the_operations(read, name):
    profile = read(name)
    assert profile.breakdown.copies_us > 50
    assert "copy" not in {op.category for op in profile.ops}


def test_xprofs_chrome_trace_gives_the_same_total(read):
    converted = read("gpu_mi300_jax_attention.converted.trace.json.gz")
    assert converted.total_self_time_us == pytest.approx(3763.002)


@pytest.mark.parametrize(
    ("name", "kernels", "total_us"), [("alexnet", 79, 10_692), ("embeddings", 6080, 401_445)]
)
def test_pytorch_kernel_totals(read, name, kernels, total_us):
    profile = read(f"kineto_a100_{name}.json.gz")
    assert sum(op.occurrences for op in profile.ops) == kernels
    assert profile.total_self_time_us == total_us


def test_pytorch_steps_and_parts(read):
    profile = read("kineto_a100_embeddings.json.gz")
    assert [step.number for step in profile.steps] == [550, 551, 552, 553, 554]
    assert profile.ops[0].part == "collectives"
    assert profile.breakdown.tables_us > 0
    assert profile.breakdown.compilation_us is None
    products = [op.name for op in profile.ops if op.category == "matmul"]
    assert products and all(re.search("cutlass|cublas|sgemm", name) for name in products)


def test_a_tpu_file_has_its_roofline_and_steps(read):
    profile = read("tpu_v6e_inference.xplane.pb")
    ops = {op.name: op for op in profile.ops}
    added = ops["broadcast_add_fusion"]
    assert added.flops == 400 * 5 * 1024 * 1024 * 256
    assert added.roofline_share == pytest.approx(8 * added.flops / 1638e9 / 3.190582, rel=1e-4)
    assert added.bound == "memory"
    assert ops["copy-start"].roofline_share is None
    # Its copies move arrays to the host's memory and back, which no donation would avoid.
    assert profile.by_category.children[0].name == "copy"
    assert {op.undonated_argument for op in profile.ops} == {None}
    assert profile.step_time_us == pytest.approx(784_000, rel=0.01)


def test_a_library_call_of_two_kernels_counts_its_work_once(read):
    ops = {op.name: op for op in read("gpu_mi300_jax_conv_8dev.xplane.pb").ops}
    convolution = ops["cudnn-conv.1"]
    assert (convolution.category, convolution.occurrences) == ("convolution", 79)
    # The HLO has a kernel of 16 x 1 x 2 x 2 for each of 5,120 x 34 x 31 x 53 outputs.
    assert convolution.flops == 40 * 2 * (16 * 4) * (5120 * 34 * 31 * 53)


@pytest.mark.parametrize("name", ["tpu_v6e_inference.xplane.pb", "gpu_v100_tf.xplane.pb"])
def test_our_chrome_trace_nests_and_reads_back(read, name, tmp_path):
    profile = read(name)
    profile.write_chrome_trace(tmp_path / "trace.json")
    assert_nested(tmp_path / "trace.json")
    again = ol.profiler.read(tmp_path / "trace.json")
    times = [{op.name: op.self_time_us for op in p.ops} for p in (again, profile)]
    assert times[0] == pytest.approx(times[1])
