"""Reading profiles, beside XProf: the real files, and a CPU profile at up to a million events.

python benchmarks/profiler_reading.py FOLDER_WITH_XPLANE_FILES
python benchmarks/profiler_reading.py     # growth
"""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import oarlock as ol
from oarlock.profiler.formats.protos import messages


def our_table(path):
    return json.dumps([vars(op) for op in ol.profiler.read(path).ops])


def our_report(path):
    """Everything that `oarlock profile report --json` prints."""
    return json.dumps(ol.profiler.read(path).to_dict())


def our_page(path):
    ol.profiler.read(path).write_html(path.with_suffix(".html"))


def xprofs_table(path, more=()):
    """It converts the file anew. The other views get the result that it saves."""
    from xprof.convert.raw_to_tool_data import xspace_to_tool_data

    table = "kernel_stats" if "v100" in path.name else "hlo_stats"
    for tool in (table, *more):
        data, _ = xspace_to_tool_data([str(path)], tool, {"use_saved_result": tool != table})
        assert data, tool


def xprofs_report(path):
    """The views that hold what our report does."""
    xprofs_table(path, ["framework_op_stats", "op_profile", "roofline_model", "overview_page"])


COMPARED = our_table, xprofs_table, our_report, xprofs_report
SIDES = {side.__name__: side for side in (*COMPARED, our_page)}


def seconds(side, path):
    start = time.perf_counter()
    side(path)
    return time.perf_counter() - start


def real_files(folder, scratch):
    print("file", *(f"{side.__name__} ms" for side in COMPARED), sep=", ")
    for original in sorted(folder.glob("*.xplane.pb")):
        # XProf writes beside the file that it reads.
        (scratch / original.stem).mkdir()
        path = Path(shutil.copy(original, scratch / original.stem))
        rounds = [[seconds(side, path) for side in COMPARED] for _ in range(16)][1:]
        # Means, so that Python's occasional collection of garbage counts.
        means = (f"{1000 * statistics.mean(times):.0f}" for times in zip(*rounds, strict=True))
        print(original.name, *means, sep=", ")


def recorded(scratch):
    import jax
    import jax.numpy as jnp

    @jax.jit
    def step(x):
        return jax.lax.fori_loop(0, 50, lambda _, x: jnp.tanh(x @ x), x)

    x = step(jnp.ones((64, 64)))
    with ol.profiler.record(scratch) as path:
        for number in range(10):
            with jax.profiler.StepTraceAnnotation("train", step_num=number):
                step(x).block_until_ready()
    return next(Path(path).iterdir())


def repeated(source, events, path):
    """Writes a profile that goes on as `source` does, until it has that many events."""
    space = messages.XSpace.FromString(source.read_bytes())
    (host,) = (plane for plane in space.planes if plane.name == b"/host:CPU")
    links = {entry.key for entry in host.stat_metadata if entry.value.name in (b"_p", b"_c")}
    lines = [list(map(messages.XEvent.FromString, line.events)) for line in host.lines]
    period = max(event.offset_ps + event.duration_ps for line in lines for event in line)
    for line, originals in zip(host.lines, lines, strict=True):
        for event in originals * (round(events / sum(map(len, lines))) - 1):
            event.offset_ps += period
            for stat in event.stats:
                if stat.metadata_id in links:
                    stat.uint64_value = (stat.uint64_value + 2**44) % 2**64
            line.events.append(event.SerializeToString())
    path.parent.mkdir()
    path.write_bytes(space.SerializeToString())
    return sum(len(line.events) for line in host.lines)


def measure(side, warm_up, path):
    """In a process of its own: seconds, and the megabytes that it adds to the peak."""
    side(warm_up)
    status = Path("/proc/self/status")

    def peak_mb():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1024

    before = peak_mb()
    print(f"{seconds(side, path):.2f}, {peak_mb() - before:.0f}")


def kernels(events, path):
    """Writes a Chrome trace like PyTorch's, of operators, their launches and their kernels."""
    listed = []
    for i in range(events // 3):
        link = {"args": {"correlation": i}, "ph": "X", "tid": 1}
        listed += [
            {"name": f"aten::op{i % 50}", "cat": "cpu_op", "ph": "X", "pid": 9, "tid": 1, "dur": 8},
            {"name": "cudaLaunchKernel", "cat": "cuda_runtime", "pid": 9, "dur": 2, **link},
            {"name": f"kernel{i % 50}", "cat": "kernel", "pid": 0, "dur": 7, **link},
        ]
        for delay, event in enumerate(listed[-3:]):
            event["ts"] = 10 * i + delay
    path.write_text(json.dumps({"traceEvents": listed}))
    return path


def growth(scratch):
    source, small = recorded(scratch), kernels(99, scratch / "small.json")
    print("events, file MB; then s and MB of: our report, our page, XProf, our report from JSON")
    for events in (125_000, 250_000, 500_000, 1_000_000):
        path = scratch / str(events) / "host.xplane.pb"
        count = repeated(source, events, path)
        runs = [(side, source, path) for side in ("our_report", "our_page", "xprofs_table")]
        runs.append(("our_report", small, kernels(events, scratch / "large.json")))
        results = [subprocess.check_output([sys.executable, __file__, *r], text=True) for r in runs]
        print(count, round(path.stat().st_size / 1e6), *map(str.strip, results), sep=", ")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        match sys.argv[1:]:
            case []:
                growth(Path(folder))
            case [files]:
                real_files(Path(files), Path(folder))
            case [side, warm_up, path]:
                measure(SIDES[side], Path(warm_up), Path(path))
