"""A profile as Python objects."""

import dataclasses
import functools
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from oarlock._base import remote
from oarlock.cost.devices import Hardware, for_device, resolve
from oarlock.profiler import _chrome, sessions, xplane
from oarlock.profiler._export import chrome_trace
from oarlock.profiler._findings import findings
from oarlock.profiler._results import Breakdown, Group, Node, Op, Peaks, Step
from oarlock.profiler._runs import Operations, find
from oarlock.profiler._steps import Clock, find_steps
from oarlock.profiler._text import report
from oarlock.profiler._totals import Totals
from oarlock.profiler._trace import Trace
from oarlock.profiler.page import page_of

JSON_VERSION = 1
#: Protobuf's own limit.
MAX_FILE_BYTES = 2**31 - 1
#: A plane's tag and length, and then the tag of its id or name.
_XPLANE = re.compile(rb"\n[\x80-\xff]*[\x00-\x7f][\x08\x12]")
_JSON = re.compile(rb"(\xef\xbb\xbf)?\s*[{[]")
_PRODUCTS = "matmul", "convolution"


def read(path: remote.Location, hardware: Hardware | remote.Location | None = None) -> "Profile":
    """Read an .xplane.pb file or a Chrome trace, gzipped or not.

    Args:
        path: A file, a capture's folder with a file for each host, or a run folder or log folder,
            for its latest capture. It may be in s3:// or gs://.
        hardware: What to take the roofline from, as for `oarlock.cost.estimate`. By default, the
            device that the file names, if its peak figures are known.
    """
    chosen = None if hardware is None else resolve(hardware)
    return Profile(os.fspath(path), [load(file) for file in sessions.find(path)], chosen)


def load(path: str) -> Trace:
    try:
        with sessions.open_file(path) as raw, io.BufferedReader(raw) as stored:
            # It only peeks, as a pipe cannot go back.
            is_zipped = stored.peek(2).startswith(b"\x1f\x8b")
            file = gzip.GzipFile(fileobj=stored) if is_zipped else stored
            head = file.read(1024)
            parse = xplane.parse if _XPLANE.match(head) else _JSON.match(head) and _chrome.parse
            data = bytearray(head)
            while parse and len(data) <= MAX_FILE_BYTES and (more := file.read(2**18)):
                data += more
        if parse and len(data) <= MAX_FILE_BYTES:
            return parse(data, sessions.host_of(path))
    except (DecodeError, EOFError, gzip.BadGzipFile, zlib.error, json.JSONDecodeError) as e:
        at = f" at line {e.lineno}, column {e.colno}" if isinstance(e, json.JSONDecodeError) else ""
        raise ValueError(f"{path} is cut short or damaged{at}. Copy or capture it again.") from None
    except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError) as e:
        raise ValueError(f"{path} is not a valid trace: {e}.") from None
    if parse:
        raise ValueError(f"{path} holds over 2 GiB, which is the limit. Capture a shorter time.")
    what = "neither an .xplane.pb file nor a Chrome trace" if head else "empty"
    raise ValueError(f"{path} is {what}.")


class Profile:
    """Where the time went. Times are in microseconds, and what the file does not tell is None.

    `print(profile)` shows the report. Rows come costliest first.

    Attributes:
        devices: Those that ran anything.
        device_name: Such as "TPU v6 Lite" or "CPU".
        total_self_time_us: Of all operations, summed over the devices.
        ops: Each compiled instruction, or each kernel.
        notes: What was left out or assumed.
    """

    def __init__(self, path: str, traces: Sequence[Trace], hardware: Hardware | None) -> None:
        self.path = path
        found = [find(trace) for trace in traces]
        self._hosts = [(each, find_steps(each)) for each in found if each.runs]
        if not self._hosts:
            raise ValueError(
                f"No operation ran while {path} was captured. Capture while the job takes steps, "
                "and wait for their results with jax.block_until_ready before the capture ends."
            )
        origins = [operations.trace.origin_ns for operations, _ in self._hosts]
        first = min(filter(None, origins), default=0)
        #: Picoseconds from the earliest host's start to each one's, within what 64 bits hold.
        self._shifts = [min((origin or first) - first, 10**15) * 1000 for origin in origins]
        self._clocks = [Clock(operations) for operations, _ in self._hosts]
        self.devices = tuple(
            self._place(operations, device)
            for (operations, _), clock in zip(self._hosts, self._clocks, strict=True)
            for device in clock.devices
        )
        self.device_name, stated = _device(self._hosts[0][0])
        self._hardware = hardware or stated
        self._totals = Totals(self._hosts, self._hardware)
        self.total_self_time_us = self._totals.self_time_us
        self.ops: tuple[Op, ...] = self._totals.ops()
        silent = [f"Nothing ran on {each.trace.host}." for each in found if not each.runs]
        self.notes = tuple(dict.fromkeys([*(n for t in traces for n in t.notes), *silent]))

    @functools.cached_property
    def lines(self) -> tuple[Group, ...]:
        """By source line."""
        return self._totals.groups(lambda site: site.source)

    @functools.cached_property
    def framework_ops(self) -> tuple[Group, ...]:
        """By the framework's name for an operation, or the compiler's where there is none."""
        return self._totals.groups(lambda site: site.scope or site.name)

    @functools.cached_property
    def by_category(self) -> Node:
        return self._totals.tree(lambda site: [site.category])

    @functools.cached_property
    def by_program(self) -> Node:
        """By program, and within it by function and named scope."""
        return self._totals.tree(lambda site: site.path)

    @functools.cached_property
    def breakdown(self) -> Breakdown:
        """From the first to the last of the operations, steps, waits and compilations."""
        sums = []
        for (_, steps), clock in zip(self._hosts, self._clocks, strict=True):
            times = np.concatenate([clock.span, steps.start, steps.end])
            sums.append(clock.split(times.min(keepdims=True), times.max(keepdims=True)))
        parts = {name: sum(s[name][0] for s in sums) / len(self.devices) for name in sums[0]}
        return Breakdown(**self._in_microseconds(parts))

    @functools.cached_property
    def steps(self) -> tuple[Step, ...]:
        """The first host's, in order."""
        steps, clock = self._hosts[0][1], self._clocks[0]
        sums = clock.split(steps.start, steps.end)
        return tuple(
            Step(
                number=steps.numbers[i],
                count=count,
                start_us=float((steps.start[i] + self._shifts[0]) / 1e6),
                **self._in_microseconds(
                    {name: times[i] / count / len(clock.devices) for name, times in sums.items()}
                ),
            )
            for i, count in enumerate(steps.counts.tolist())
        )

    @functools.cached_property
    def mean_step(self) -> Breakdown | None:
        if not self.steps:
            return None
        counts = [step.count for step in self.steps]
        means: dict[str, Any] = {}
        for field in dataclasses.fields(Breakdown):
            times = [getattr(step, field.name) for step in self.steps]
            means[field.name] = None if None in times else float(np.average(times, weights=counts))
        return Breakdown(**means)

    @property
    def step_time_us(self) -> float | None:
        """The median."""
        if not self.steps:
            return None
        times, counts = zip(*((step.time_us, step.count) for step in self.steps), strict=True)
        return float(np.quantile(times, 0.5, weights=counts, method="inverted_cdf"))

    @property
    def peaks(self) -> Peaks | None:
        """What the roofline is made of."""
        if (hardware := self._hardware) is None:
            return None
        sites = [total.site for total in self._totals.all if total.site.flops]
        dtype = next((site.dtype for site in sites if site.category in _PRODUCTS), "bf16")
        return Peaks(
            name=hardware.name,
            flops_per_s=hardware._matrix_rate(dtype),
            memory_bytes_per_s=hardware.memory_bytes_per_s,
        )

    @property
    def matrix_utilization(self) -> float | None:
        """The FLOPs of matrix products, over what the devices could do in the whole time."""
        products = [total for total in self._totals.all if total.site.category in _PRODUCTS]
        if not (self.peaks and self.breakdown.time_us):
            return None
        if any(total.site.flops is None for total in products):
            return None
        flops = sum(total.occurrences * (total.site.flops or 0) for total in products)
        # Virtual CPUs share their host's cores.
        units = self._hosts if self._hardware and self._hardware.is_shared else self.devices
        return flops / self.peaks.flops_per_s / len(units) / self.breakdown.time_us * 1e6

    @property
    def findings(self) -> tuple[str, ...]:
        """The three largest costs, in words."""
        return findings(self.breakdown, self._totals)

    def to_dict(self) -> dict[str, Any]:
        """Every attribute, in the form that `json.dumps` takes."""
        names = """path device_name devices peaks total_self_time_us step_time_us matrix_utilization
            findings notes breakdown mean_step steps ops lines framework_ops by_category
            by_program""".split()  # noqa: SIM905
        return {"version": JSON_VERSION} | {name: plain(getattr(self, name)) for name in names}

    def write_html(self, path: remote.Location) -> None:
        """One page that needs no network."""
        self._write(path, page_of(self))

    def write_chrome_trace(self, path: remote.Location) -> None:
        """For Perfetto. A name that ends in .gz is compressed."""
        data = chrome_trace(self)
        self._write(path, gzip.compress(data, 3) if os.fspath(path).endswith(".gz") else data)

    def __str__(self) -> str:
        return report(self)

    def __repr__(self) -> str:
        return f"<Profile of {self.path}: {len(self.ops)} operations>"

    def _write(self, path: remote.Location, data: bytes) -> None:
        if os.path.realpath(path) == os.path.realpath(self.path):
            raise ValueError(f"{path} is the profile itself. Name another file to write.")
        remote.write(path, data)

    def _place(self, operations: Operations, process: str) -> str:
        return f"{operations.trace.host} {process}" if len(self._hosts) > 1 else process

    def _in_microseconds(self, parts: dict[str, Any]) -> dict[str, Any]:
        times: dict[str, Any] = {f"{name}_us": float(time / 1e6) for name, time in parts.items()}
        times["time_us"] = sum(times.values())
        if not any(clock.knows_input_wait for clock in self._clocks):
            times["input_wait_us"] = None
        if not any(clock.knows_compilation for clock in self._clocks):
            times["compilation_us"] = None
        return times


def plain(value: Any) -> Any:
    """Like `dataclasses.asdict`, without its slow deep copies."""
    if isinstance(value, tuple):
        return list(map(plain, value))
    if isinstance(value, Node):
        return vars(value) | {"children": list(map(plain, value.children))}
    return dict(vars(value)) if dataclasses.is_dataclass(value) else value


def _device(operations: Operations) -> tuple[str | None, Hardware | None]:
    """The name of the devices, and their figures from our list or else from the file."""
    process = operations.runs[0].device
    stats = operations.trace.devices.get(process, {})
    kind = re.search(r"/device:([A-Z]+)", process)
    name = stats.get("device_type_string") or stats.get("gpu_device_name")
    if not isinstance(name, str):
        return kind and f"{stats.get('device_vendor', '')} {kind[1]}".strip(), None
    rates = [stats.get(f"peak_{k}_per_second") for k in ("teraflops", "hbm_bw_gigabytes")]
    flops, memory = (rate if isinstance(rate, float) and 1 <= rate < 1e9 else 0 for rate in rates)
    if (known := for_device(name)) or not (flops and memory):
        return name, known
    # A roofline has no use for the memory's size.
    return name, Hardware(
        name=name, flops_per_s=flops * 1e12, memory_bytes=1, memory_bytes_per_s=memory * 1e9
    )
