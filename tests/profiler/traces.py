"""Small traces whose right figures can be worked out in the head. Times are in microseconds."""

import json

from oarlock.cli import main
from oarlock.profiler.formats.protos import messages


def event(name, start, duration, /, **stats):
    return name, start, duration, stats


def op(name, start, duration, **stats):
    return event(name, start, duration, hlo_op=name, hlo_module="jit_f", program_id=1, **stats)


def xspace(planes, stats=None):
    """`planes` is {plane: {line: events}}, and `stats` {plane: {name: value}}."""
    space = messages.XSpace()
    for plane_name, lines in planes.items():
        plane, names, stat_names = space.planes.add(name=plane_name.encode()), {}, {}

        def encode(values, ids=stat_names):
            kinds = {int: "int64_value", float: "double_value", str: "str_value"}
            return [
                {
                    "metadata_id": ids.setdefault(key, len(ids) + 1),
                    kinds[type(value)]: value.encode() if isinstance(value, str) else value,
                }
                for key, value in values.items()
            ]

        for stat in encode((stats or {}).get(plane_name, {})):
            plane.stats.add(**stat)
        for number, (line_name, events) in enumerate(lines.items()):
            line = plane.lines.add(id=number, name=line_name.encode())
            for name, start, duration, values in events:
                message = messages.XEvent(
                    metadata_id=names.setdefault(name, len(names) + 1),
                    offset_ps=start * 10**6,
                    duration_ps=duration * 10**6,
                    stats=encode(values),
                )
                line.events.append(message.SerializeToString())
        for entries, ids in (plane.event_metadata, names), (plane.stat_metadata, stat_names):
            for name, key in ids.items():
                entries.add(key=key, value={"id": key, "name": name.encode()})
    return space.SerializeToString()


def write(path, planes, stats=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(xspace(planes, stats))
    return path


def on_tpu(*ops, host=()):
    return {"/device:TPU:0": {"XLA Ops": ops}, "/host:CPU": {"python": host}}


def write_chrome(path, events, **more):
    path.write_text(json.dumps({"traceEvents": events, **more}))
    return path


def complete(name, start, duration, cat="", pid=1, tid=1, **args):
    place = {"ts": start, "dur": duration, "pid": pid, "tid": tid}
    return {"ph": "X", "name": name, "cat": cat, "args": args, **place}


def command(capsys, *arguments):
    """The status, standard output and standard error of `oarlock profile`."""
    try:
        main(["profile", *map(str, arguments)])
    except SystemExit as exit:
        return exit.code, *capsys.readouterr()


def assert_nested(path):
    """As Perfetto needs a Chrome trace to be, in whole nanoseconds."""
    open_until = {}
    for each in json.loads(path.read_text())["traceEvents"]:
        if each["ph"] == "X":
            start = round(1000 * each["ts"])
            end = start + round(1000 * each["dur"])
            ends = [e for e in open_until.get(each["tid"], []) if e > start]
            assert all(end <= outer for outer in ends), each
            open_until[each["tid"]] = [*ends, end]
    assert open_until


LOOKUP = "jit(f)/lookup_item/jit(lookup)/gather:"


#: Two marked steps on a TPU. The second stands for four, and waits for the compiler.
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


def self_times(rows):
    return {row.name: row.self_time_us for row in rows}
