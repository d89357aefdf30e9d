"""The difference between two profiles."""

import json

import oarlock as ol
from tests.profiler.traces import command, event, on_tpu, op, write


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
