"""`read` and `Profile`, which join the readers, the analysis and the renderers for users."""

import gzip
import os

from oarlock._base import remote
from oarlock._base.remote import Location
from oarlock._base.types import JsonObject
from oarlock.cost.devices import Hardware, resolve
from oarlock.profiler import sessions
from oarlock.profiler.analysis.summary import Summary
from oarlock.profiler.formats.files import load
from oarlock.profiler.render.chrome_trace import chrome_trace
from oarlock.profiler.render.json_report import json_report
from oarlock.profiler.render.page import profile_page
from oarlock.profiler.render.text import profile_report


def read(path: Location, hardware: Hardware | Location | None = None) -> "Profile":
    """Reads a profile, and works out where its time went. It does not import JAX.

    Args:
        path: An .xplane.pb file or a Chrome trace, gzipped or not; or a capture's folder, whose
            hosts are added up; or a log or run folder, for its latest capture. It may be in s3://
            or gs://.
        hardware: What to take the roofline from: a name such as "h100", "local" for this machine,
            a TOML file or a `Hardware`. By default it is the device that the file names, if that
            device's peak rates are known.

    Returns:
        The profile. Printing it shows a report.

    Raises:
        ValueError: There is no profile at `path`; or a file is damaged, of another kind or over
            2 GiB; or no operation ran in it; or the hardware is unknown.
        OSError: A file or an object store cannot be reached.

    Example:
        Any Chrome trace can be read. This one has an event of 30 µs within one of 40 µs.

        >>> import json, pathlib
        >>> import oarlock as ol
        >>> events = [
        ...     {"ph": "X", "name": "load", "ts": 0, "dur": 40},
        ...     {"ph": "X", "name": "parse", "ts": 5, "dur": 30},
        ... ]
        >>> _ = pathlib.Path("trace.json").write_text(json.dumps(events))
        >>> profile = ol.profiler.read("trace.json")
        >>> [(op.name, op.self_time_us, op.total_time_us) for op in profile.ops]
        [('parse', 30.0, 30.0), ('load', 10.0, 40.0)]
    """
    resolved = None if hardware is None else resolve(hardware)
    traces = [load(file) for file in sessions.find_files(path)]
    return Profile(os.fspath(path), traces, resolved)


class Profile(Summary):
    """Where a job's time went. `read` makes one, and `print(profile)` shows its report.

    Times are in microseconds, and rows come with the costliest first. A figure that the file does
    not give is None, and never zero.

    Attributes:
        path: What was passed to `read`.
        findings: The largest costs, each as a sentence.
        ops: A row for each compiled instruction, or for each kernel if the file has no programs.
        lines: A row for each source line.
        framework_ops: A row for each of the framework's names, such as "jit(step)/mlp/dot_general".
        by_category: A tree of the operations by category.
        by_program: A tree of the operations by program, function and named scope.
        breakdown: What the time on the clock went to, averaged over the devices.
        steps: The same for each of the first host's steps.
        mean_step: The same for the average step.
        step_time_us: The time of the median step.
        total_self_time_us: The self time of all operations, summed over the devices.
        devices: The names of the devices that ran any operation.
        device_name: Their kind, such as "TPU v6 Lite" or "CPU".
        peaks: One device's peak FLOP/s and memory bandwidth.
        matrix_utilization: The share of the devices' peak FLOP/s that matrix products used.
        notes: Sentences about what was left out or assumed.
    """

    def to_dict(self) -> JsonObject:
        """Returns every attribute under its own name, and "version", as `json.dumps` takes them."""
        return json_report(self)

    def write_html(self, path: Location) -> None:
        """Writes one page with the findings, a timeline, the tables and a roofline plot.

        The page needs no network.

        Args:
            path: The file to write, which may be in s3:// or gs://.

        Raises:
            ValueError: `path` is the profile itself.
            OSError: It cannot be written.
        """
        self._write(path, profile_page(self))

    def write_chrome_trace(self, path: Location) -> None:
        """Writes every event as a Chrome trace, which Perfetto opens.

        Args:
            path: The file to write, which may be in s3:// or gs://. It is compressed if its name
                ends in .gz.

        Raises:
            ValueError: `path` is the profile itself.
            OSError: It cannot be written.
        """
        data = chrome_trace(self)
        if os.fspath(path).endswith(".gz"):
            data = gzip.compress(data, compresslevel=3)
        self._write(path, data)

    def __str__(self) -> str:
        return profile_report(self)

    def __repr__(self) -> str:
        return f"<Profile of {self.path}: {len(self.ops)} operations>"

    def _write(self, path: Location, data: bytes) -> None:
        if os.path.realpath(path) in map(os.path.realpath, [self.path, *self._files]):
            raise ValueError(f"{path} is the profile itself. Name another file to write.")
        remote.write(path, data)
