"""Traces a trainer's steps, as the environment variable asks."""

import contextlib
import dataclasses
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from oarlock._base import remote
from oarlock._base.checks import check_choice, check_integer
from oarlock._base.files import naming
from oarlock._base.mirror import Mirror
from oarlock.tracer._heat_map import Heat
from oarlock.tracer._options import MODES, PATTERNS, Options
from oarlock.tracer._results import Trace
from oarlock.tracer._tensorboard import Events
from oarlock.tracer._tracer import Traced

VARIABLE = "OARLOCK_TRACE"

#: The file in a trace folder that has one line of JSON for each traced step.
TRACE_FILE = "trace.jsonl"
_LINES = TRACE_FILE
_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def _switch(text: str) -> bool:
    check_choice("it", text.lower(), (*_ON, *_OFF, ""))
    return text.lower() not in _OFF


_PARSERS: dict[str, Callable[[str], Any]] = {
    "mode": str,
    "statistics": lambda text: text.split(","),
    "threshold": float,
    "per_shard": _switch,
    "level": int,
    **dict.fromkeys(PATTERNS, str),
    "op_range": lambda text: tuple(map(int, text.split(":"))),
    "every": int,
    "out": str,
}


class Settings(NamedTuple):
    options: Options
    every: int
    #: A folder, "-" for standard error, or "" for the trainer's folder if there is one.
    out: str


def from_environment() -> Settings | None:
    text = os.environ.get(VARIABLE, "").strip()
    if text.lower() in ("", *_OFF):
        return None
    try:
        words = [] if text.lower() in _ON else _words(text)
        given = dict(map(_setting, words))
        every, out = check_integer("every", given.pop("every", 1), 1), given.pop("out", "")
        # The trainer replays a bad step itself.
        return Settings(Options(**given, blame=False), every, out)
    except (TypeError, ValueError) as error:
        raise ValueError(f"In {VARIABLE}: {error}") from None


def _words(text: str) -> list[str]:
    words = shlex.shlex(text, posix=True)
    # A backslash or a # belongs to the regular expression that it is in.
    words.whitespace_split, words.escape, words.commenters = True, "", ""
    return list(words)


def _setting(word: str) -> tuple[str, Any]:
    name, _, value = ("mode", "", word) if word in MODES else word.partition("=")
    if name not in _PARSERS:
        raise ValueError(
            f"{word!r} is neither a mode ({', '.join(MODES)}) nor NAME=VALUE with one of the "
            f"names {', '.join(_PARSERS)}."
        )
    try:
        return name, _PARSERS[name](value)
    except ValueError as error:
        raise ValueError(f"cannot read {word!r}: {error}") from None


class Session:
    """Every process traces, and process 0 writes."""

    def __init__(self, step: Callable[..., Any], settings: Settings, home: str | None) -> None:
        self.traced, self._every = Traced(step, settings.options), settings.every
        folder = settings.out or (home and remote.join(home, "trace"))
        self._location = folder
        self._mirror = Mirror(folder) if folder and settings.out != "-" else None
        self._heat = Heat()
        self._reported: object = None
        self._events: Events | None = None

    def untraced_after(self, step: int) -> int:
        """How many steps come before the next traced one. The first is traced."""
        return -step % self._every

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        if self._mirror is None or jax.process_index():
            yield
            return
        folder = self._mirror.path
        with self._mirror.kept(_LINES), contextlib.closing(Events(folder)) as self._events:
            print(f"{VARIABLE} is set, so traces go to {self._location}.", file=sys.stderr)
            try:
                yield
            finally:
                if not self._heat.is_empty:
                    self._heat.draw(folder / "heat_map.svg")

    def write(self, trace: Trace, step: int) -> None:
        if jax.process_index():
            return
        trace = dataclasses.replace(trace, step=step)
        if self._mirror is None or self._events is None:
            print(trace.table(), file=sys.stderr)
            return
        folder = self._mirror.path
        with naming(folder), (folder / _LINES).open("a") as lines:
            print(trace.to_json(tensors=False), file=lines)
            if trace.tensors is not self._reported:
                (folder / "report.txt").write_text(trace.report() + "\n", "utf-8")
                self._reported = trace.tensors
        self._events.add(trace)
        self._heat.add(trace)
