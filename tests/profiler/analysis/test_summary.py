"""The figures of traces that are made up, so that the right ones are known."""

import pytest

import oarlock as ol
from tests.profiler.traces import complete, event, on_tpu, op, self_times, write, write_chrome


def test_self_time_leaves_out_what_is_nested(steps):
    profile = ol.profiler.read(steps)
    assert self_times(profile.ops) == {
        "dot.1": 70,
        "while.1": 10,
        "gather.1": 10,
        "all-reduce.1": 10,
    }
    dot, loop = profile.ops[0], next(op for op in profile.ops if op.name == "while.1")
    assert (dot.occurrences, dot.share, dot.flops, dot.source) == (2, 0.7, 18 * 10**9, "m.py:3")
    assert (loop.total_time_us, profile.ops[-1].cumulative_share) == (50, pytest.approx(1))
    assert self_times(profile.lines) == {"m.py:3": 70}
    assert self_times(profile.by_category.children) == {
        "matmul": 70,
        "control flow": 10,
        "table lookup": 10,
        "collective": 10,
    }
    (function,) = profile.by_program.children
    assert self_times(function.children) == {
        "mlp": 70,
        "lookup_item": 10,
        "update_params": 10,
        "while.1": 10,
    }


def test_each_moment_of_a_step_goes_to_one_part(steps):
    profile = ol.profiler.read(steps)
    first, second = profile.steps
    assert (first.number, first.time_us, second.count, second.time_us) == (7, 100, 4, 25)
    assert list(first.parts.values()) == [40, 10, 0, 10, 10, 0, 30]
    assert list(second.parts.values()) == [10, 0, 0, 0, 0, 25 / 4, 35 / 4]
    assert list(profile.breakdown.parts.values()) == [80, 10, 0, 10, 10, 25, 65]
    assert (profile.step_time_us, profile.mean_step.time_us) == (25, 40)
    assert profile.ops[0].time_per_step_us == 14
    assert [text.split(":")[0] for text in profile.findings] == [
        "35.0% of the time (70.0 µs)",
        "32.5% of the time (65.0 µs)",
        "12.5% of the time (25.0 µs)",
    ]
    assert "m.py:3" in profile.findings[0] and "compilation" in profile.findings[2]


def test_steps_that_do_not_wait_for_the_device_are_averaged(tmp_path):
    ops = [op("dot.1", 5 + 1000 * i, 1000) for i in range(4)]
    marks = [event("train", 10 * i, 10, step_num=i) for i in range(4)]
    profile = ol.profiler.read(write(tmp_path / "a.xplane.pb", on_tpu(*ops, host=marks)))
    assert profile.step_time_us == 4005 / 4


def test_a_cpu_operation_lasts_until_its_last_piece_is_done(tmp_path):
    first = [op("dot.1", 0, 5, device_ordinal=0, _p=1), op("copy.1", 6, 2, device_ordinal=0, _p=2)]
    second = [
        event("end: copy.1", 12, 0, _c=2),
        event("ThreadpoolListener::StartRegion", 20, 0),
        # The thread that finishes the product goes on to its user, and marks the end after that.
        op("add.1", 50, 30, device_ordinal=0, _p=3),
        event("end: add.1", 79, 0, _c=3),
        event("end: dot.1", 81, 0, _c=1),
    ]
    path = write(tmp_path / "a.xplane.pb", {"/host:CPU": {"first": first, "second": second}})
    profile = ol.profiler.read(path)
    assert self_times(profile.ops) == {"dot.1": 50, "add.1": 30, "copy.1": 6}
    assert profile.breakdown.compute_us == 80


def test_the_roofline_comes_from_the_file_or_from_the_user(tmp_path):
    ops = op("dot.1", 0, 10, flops=10**9, bytes_accessed=10**5), op("x.1", 15, 5)
    peaks = {"peak_teraflops_per_second": 400.0, "peak_hbm_bw_gigabytes_per_second": 1000.0}
    stats = {"/device:TPU:0": {"device_type_string": "TPU v99", **peaks}}
    path = write(tmp_path / "a.xplane.pb", on_tpu(*ops), stats)
    profile = ol.profiler.read(path)
    dot, other = profile.ops
    assert (dot.roofline_share, dot.bound) == (pytest.approx(0.25), "compute")
    assert profile.matrix_utilization == pytest.approx(0.125)
    assert (other.flops, other.roofline_share, profile.by_category.flops) == (None, None, None)
    assert ol.profiler.read(path, "h100").ops[0].roofline_share == pytest.approx(100 / 989)


def test_a_pytorch_kernel_gets_its_operators_scope_and_work(tmp_path):
    shapes = {"Input Dims": [[5], [8, 3], [3, 5], [], []], "Input type": ["float"] * 5}
    events = [
        complete("ProfilerStep#1", 0, 100, "user_annotation"),
        complete("forward", 0, 50, "user_annotation"),
        complete("aten::addmm", 1, 10, "cpu_op", **shapes),
        *(complete("cudaLaunchKernel", i, 1, "cuda_runtime", correlation=i) for i in (2, 4)),
        complete("sgemm", 20, 30, "kernel", pid=0, correlation=2),
        complete("splitK", 50, 2, "kernel", pid=0, correlation=4),
        complete("Memcpy HtoD", 60, 9, "gpu_memcpy", pid=0),
    ]
    devices = [{"id": 0, "name": "NVIDIA H100 80GB HBM3"}]
    profile = ol.profiler.read(write_chrome(tmp_path / "a.json", events, deviceProperties=devices))
    product, _ = profile.ops
    assert (product.scope, product.category) == ("forward/aten::addmm", "matmul")
    assert (product.flops, product.bytes_accessed) == (2 * 8 * 3 * 5, 4 * (24 + 15 + 40))
    assert profile.framework_ops[0].flops == product.flops
    assert (profile.peaks.name, profile.step_time_us) == ("h100", 100)
    assert profile.notes[0].startswith("9.00 µs of memory copies")
    assert (profile.breakdown.copies_us, profile.breakdown.idle_us) == (9, 100 - 32 - 9)
    on_cpu = ol.profiler.read(write_chrome(tmp_path / "b.json", events[:3]))
    assert [(op.name, op.flops) for op in on_cpu.ops] == [("aten::addmm", product.flops)]
