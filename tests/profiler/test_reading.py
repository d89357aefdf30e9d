"""Traces that are made up, so that every figure is known."""

import gzip
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oarlock as ol
from oarlock.profiler._columns import columns
from oarlock.profiler._intervals import Union, lanes
from oarlock.profiler._wire import messages
from tests.profiler.traces import command, complete, event, on_tpu, op, write, write_chrome, xspace

LOOKUP = "jit(f)/lookup_item/jit(lookup)/gather:"
STEPS = on_tpu(
    op("gather.1", 10, 10, tf_op=LOOKUP),
    op("while.1", 20, 50),
    op("dot.1", 22, 30, tf_op="jit(f)/jvp(mlp)/dot_general:", source="m.py:3", flops=9 * 10**9),
    op("all-reduce.1", 55, 10, tf_op="jit(f)/update_params/psum:"),
    op("dot.1", 140, 40, tf_op="jit(f)/jvp(mlp)/dot_general:", source="m.py:3", flops=9 * 10**9),
    host=[
        event("train", 0, 90, step_num=7),
        event("input wait", 0, 15),
        event("train", 100, 100, step_num=8),
        event("backend_compile_and_load", 105, 25),
        event("steps", 190, 1, count=4),
    ],
)


@pytest.fixture
def steps(tmp_path):
    return write(tmp_path / "steps.xplane.pb", STEPS)


def times(rows):
    return {row.name: row.self_time_us for row in rows}


def test_self_time_leaves_out_what_is_nested(steps):
    profile = ol.profiler.read(steps)
    assert times(profile.ops) == {"dot.1": 70, "while.1": 10, "gather.1": 10, "all-reduce.1": 10}
    dot, loop = profile.ops[0], next(op for op in profile.ops if op.name == "while.1")
    assert (dot.occurrences, dot.share, dot.flops, dot.source) == (2, 0.7, 18 * 10**9, "m.py:3")
    assert (loop.total_time_us, profile.ops[-1].cumulative_share) == (50, pytest.approx(1))
    assert times(profile.lines) == {"m.py:3": 70}
    assert times(profile.by_category.children) == {
        "matmul": 70,
        "control flow": 10,
        "table lookup": 10,
        "collective": 10,
    }
    (function,) = profile.by_program.children
    assert times(function.children) == {
        "mlp": 70,
        "lookup_item": 10,
        "update_params": 10,
        "while.1": 10,
    }


def test_each_moment_of_a_step_goes_to_one_part(steps):
    profile = ol.profiler.read(steps)
    first, second = profile.steps
    assert (first.number, first.time_us, second.count, second.time_us) == (7, 100, 4, 25)
    assert list(first.parts.values()) == [40, 10, 10, 10, 0, 30]
    assert list(second.parts.values()) == [10, 0, 0, 0, 25 / 4, 35 / 4]
    assert list(profile.breakdown.parts.values()) == [80, 10, 10, 10, 25, 65]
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
    assert times(profile.ops) == {"dot.1": 50, "add.1": 30, "copy.1": 6}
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


def test_a_run_folder_gives_its_latest_capture_with_all_hosts(tmp_path):
    captures = tmp_path / "run [1]" / "plugins" / "profile"
    os.utime(write(captures / "z" / "a.xplane.pb", on_tpu(op("old", 0, 1))), (0, 0))
    for host, time in {"a": 3, "b": 4}.items():
        write(captures / "new" / f"{host}.xplane.pb", on_tpu(op("dot.1", 0, time)))
    write(captures / "new" / "c.xplane.pb", on_tpu(host=[event("sleep", 0, 9)]))
    (captures / "new" / "a.trace.json.gz").write_bytes(b"unread")
    profile = ol.profiler.read(tmp_path / "run [1]")
    assert times(profile.ops) == {"dot.1": 7}
    assert profile.devices == ("a /device:TPU:0", "b /device:TPU:0")
    assert profile.notes == ("Nothing ran on c.",)


def test_a_folder_of_links(steps):
    (links := steps.parent / "links").mkdir()
    (links / steps.name).symlink_to(steps)
    (links / "gone.xplane.pb").mkdir()
    assert ol.profiler.read(links).total_self_time_us == 100


def test_batches_of_events_change_nothing(steps, monkeypatch):
    whole = ol.profiler.read(steps).to_dict()
    monkeypatch.setattr("oarlock.profiler.xplane._BATCH", 2)
    assert ol.profiler.read(steps).to_dict() == whole


INTEGERS = st.sampled_from([0, 1, -1, 2**63 - 1, -(2**63)]) | st.integers(0, 2**40)


@given(
    st.lists(st.tuples(INTEGERS, INTEGERS, INTEGERS, st.lists(INTEGERS, max_size=2)), max_size=4)
)
def test_columns_hold_what_each_message_does(rows):
    stats = [[messages.XStat(int64_value=value) for value in row[3]] for row in rows]
    events = [
        messages.XEvent(metadata_id=key, offset_ps=start, duration_ps=duration, stats=own)
        for (key, start, duration, _), own in zip(rows, stats, strict=True)
    ]
    integers, (found, owners) = columns(messages.XEvents, [e.SerializeToString() for e in events])
    assert list(zip(*integers, strict=True)) == [row[:3] for row in rows]
    assert list(zip(owners, map(messages.XStat.FromString, found), strict=True)) == [
        (position, stat) for position, own in enumerate(stats) for stat in own
    ]


def test_any_chrome_trace(tmp_path):
    place = {"pid": 1, "tid": "main"}
    events = [
        {"ph": "E", "ts": 0, **place},
        {"ph": "B", "name": "outer", "ts": 1.5, **place},
        complete("inner", 2, 3, **place),
        {"ph": "i", "name": "mark", "ts": 3, **place},
        {"ph": "E", "ts": 11.5, **place},
        {},
    ]
    (path := tmp_path / "trace").write_bytes(gzip.compress(json.dumps(events).encode("utf-8-sig")))
    assert times(ol.profiler.read(path).ops) == {"outer": 7, "inner": 3}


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
    on_cpu = ol.profiler.read(write_chrome(tmp_path / "b.json", events[:3]))
    assert [(op.name, op.flops) for op in on_cpu.ops] == [("aten::addmm", product.flops)]


def test_diff_matches_operations_by_scope_and_compares_a_step(tmp_path, capsys):
    def profile(name, count, numbering, matmul_us, add_us):
        ops, marks = [], [event("train", 100 * i, 100, step_num=i) for i in range(count)]
        for start in range(0, 100 * count, 100):
            ops.append(op(f"fusion.{numbering}", start, matmul_us, tf_op="jit(f)/dot_general:"))
            ops.append(op(f"fusion.{numbering + 1}", start + 60, add_us, tf_op="jit(f)/add:"))
        return write(tmp_path / f"{name}.xplane.pb", on_tpu(*ops, host=marks))

    paths = profile("a", 2, 1, 20, 9), profile("b", 5, 2, 50, 6)
    changes = json.loads(command(capsys, "diff", *paths, "--json")[1])
    assert changes["per_step"]
    assert [(c["name"], c["change_us"]) for c in changes["ops"]] == [
        ("jit(f)/dot_general", 30),
        ("jit(f)/add", -3),
    ]
    slower, faster = command(capsys, "diff", *paths)[1].split("Slower")[1].split("Faster")
    assert "+150%" in slower and "-33%" in faster
    assert "Nothing got slower" in str(ol.profiler.diff(paths[0], paths[0]))


def test_diff_compares_one_device_of_each(tmp_path):
    def profile(devices):
        lines = {"XLA Ops": [op("dot.1", 0, 60 // devices)]}
        return write(tmp_path / str(devices), {f"/device:TPU:{i}": lines for i in range(devices)})

    changes = ol.profiler.diff(profile(1), profile(3))
    assert changes.ops[0].change_us == changes.parts[0].change_us == -40


def test_a_pipe_is_read():
    out, into = os.pipe()
    os.write(into, gzip.compress(xspace(STEPS)))
    os.close(into)
    with open(out):
        assert ol.profiler.read(f"/dev/fd/{out}").total_self_time_us == 100


def test_the_report_as_json_and_as_text(steps, capsys):
    status, out, _ = command(capsys, "report", steps, "--json")
    report = json.loads(out)
    assert (status, report["version"], report["total_self_time_us"]) == (0, 1, 100)
    assert (
        report["ops"][0].items() >= {"name": "dot.1", "program_id": "1", "occurrences": 2}.items()
    )
    assert report["ops"][0]["bytes_accessed"] is None
    views = [word for view in ("op", "category", "program", "framework") for word in ("--by", view)]
    out = command(capsys, "report", steps, *views)[1]
    assert out.splitlines()[3].split()[-3:] == ["G", "unknown", "unknown"]
    assert "\n  mlp " in out and out.splitlines()[-1].startswith("3. 12.5%")


def test_names_cannot_drive_the_terminal(tmp_path, capsys):
    path = write_chrome(tmp_path / "a.json", [complete("\x1b[2J\n\ud800", 0, 1)])
    page = tmp_path / "a.html"
    for arguments in (
        ("report", path, "--html", page),
        ("diff", path, write(path.with_name("b"), STEPS)),
    ):
        out = command(capsys, *arguments)[1]
        assert r"\x1b[2J\n" in out and "\x1b" not in out


def test_a_report_imports_neither_jax_nor_grpc(steps):
    code = (
        "import sys, atexit, oarlock.cli\n"
        "atexit.register(lambda: print({'jax', 'grpc'} & set(sys.modules)))\n"
        "oarlock.cli.main(['profile', 'report', *sys.argv[1:]])"
    )
    options = "--hardware", "h100", "--html", steps.with_suffix(".html")
    out = subprocess.check_output([sys.executable, "-c", code, steps, *options], text=True)
    assert out.endswith("set()\n")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"id,label\n1,0\n", "neither an .xplane.pb file nor a Chrome trace"),
        (gzip.compress(b"\x89PNG"), "neither"),
        (xspace(STEPS)[:-9], "cut short"),
        (gzip.compress(xspace(STEPS))[:-9], "cut short"),
        (b'{"traceEvents": [{"ph": "X", ', "cut short or damaged at line 1, column 30"),
        (b'{"name": "a package"}', 'no list of "traceEvents"'),
        (b"[1, 2]", "not a valid trace"),
        (b'[{"ph": "X", "ts": NaN}]', '"ts" of the event None is NaN'),
        (b'[{"ph": "X", "name": "a", "ts": 0, "dur": null}]', "of the event 'a' is null"),
        (b"[" * 100_000, "not a valid trace"),
        (b"[]", "No operation ran"),
        (xspace(on_tpu(host=[event("sleep", 0, 9)])), "No operation ran"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named(tmp_path, capsys, data, message):
    (path := tmp_path / "bad.xplane.pb").write_bytes(data)
    status, out, error = command(capsys, "report", path)
    assert (status, out) == (2, "")
    assert message in error and str(path) in error


def test_bad_paths_and_options(steps, capsys, monkeypatch):
    (empty := steps.parent / "empty").mkdir()
    for arguments, message in [
        ([steps.parent / "missing"], "no file or folder"),
        ([empty], "has no profile"),
        ([steps, "--by", "file"], "'line'"),
        ([steps, "--hardware", "h1000"], "tpu-v5e"),
        ([steps, "--html", steps], "is the profile itself"),
    ]:
        status, _, error = command(capsys, "report", *arguments)
        assert status == 2 and message in error
    monkeypatch.setattr("oarlock.profiler._profile.MAX_FILE_BYTES", 100)
    assert "the limit" in command(capsys, "report", steps)[2]


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(0, len(xspace(STEPS)) - 1), st.integers(0, 255)), max_size=3))
def test_a_damaged_file_is_refused_or_reported(tmp_path, changes):
    data = bytearray(xspace(STEPS))
    for position, value in changes:
        data[position] = value
    (path := tmp_path / "a.xplane.pb").write_bytes(data)
    try:
        profile = ol.profiler.read(path)
    except ValueError as error:
        assert str(path) in str(error)
    else:
        assert "Largest costs" in str(profile) and json.dumps(profile.to_dict(), allow_nan=False)
        profile.write_html(tmp_path / "a.html")


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 9)), max_size=9).map(sorted))
def test_intervals_against_a_count_of_moments(spans):
    start, length = np.array(spans, np.int64).reshape(-1, 2).T
    moments = [set(range(a, a + n)) for a, n in spans]
    edges = np.arange(-7, 50, 7)
    expected = [len(set(range(a, a + 7)) & set().union(*moments)) for a in edges]
    assert Union.of(start, start + length).within(edges, edges + 7).tolist() == expected
    taken = [
        (lane, t)
        for lane, own in zip(lanes(start, start + length), moments, strict=True)
        for t in own
    ]
    assert len(taken) == len(set(taken))
