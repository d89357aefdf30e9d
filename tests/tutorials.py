"""Follows tutorials as a reader does, in an empty folder. It needs only the standard library.

    python tests/tutorials.py [--write] PAGE...

The pages' `python` and `oarlock` are those beside the interpreter that runs this file.

- A `python` block starts with a comment that names a file, and is saved as that file.
- An `sh` block is run by bash, and must succeed.
- A `text` block shows what the `sh` block before it prints, where `...` stands for lines that are
  left out. `--write` puts the real output there, for you to shorten again.
- A block that starts with `oarlock serve` keeps running, as in a second terminal. It gets a free
  port, which takes the place of the page's in all later blocks.
"""

import argparse
import contextlib
import itertools
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
#: A number, unless it is part of a name such as `ad252`.
_NUMBER = re.compile(r"(?<![\w.])(\d+(?:,\d{3})*(?:\.\d+)?(?:e-?\d+)?)")
#: Speeds, and the best epoch, which may lead the next by no more than a rounding error.
_VARYING = re.compile(r"[\d,]+ rows/s|(?<=Kept epoch )\d+")
_PAGES_PORT = ":8501"
#: Another CPU or release of JAX rounds otherwise, and training magnifies that.
_TOLERANCE = 0.02


class TutorialError(Exception):
    """A command has failed, or has printed something else than its page shows."""


def follow(page, folder, environment=os.environ, write=False):
    """Does all that the page says in `folder`, and returns the number of outputs compared."""
    text = page.read_text("utf-8")
    path = os.pathsep.join([os.path.dirname(sys.executable), environment["PATH"]])
    # The pages talk to this machine alone, and JAX warns of proxies.
    environment = {
        name: value for name, value in environment.items() if "proxy" not in name.lower()
    }
    options = {
        "cwd": folder,
        "env": {**environment, "PATH": path, "PYTHONUNBUFFERED": "1"},
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "encoding": "utf-8",
    }
    port = output = None
    outputs = {}
    with contextlib.ExitStack() as servers:
        for block in _BLOCK.finditer(text):
            language, content = block.groups()
            if language == "python":
                name = re.match(r"# (\w+\.py)\n", content)[1]
                (folder / name).write_text(content, "utf-8")
            elif language == "text":
                outputs[block] = output.replace(port, _PAGES_PORT) if port else output
            elif content.startswith("oarlock serve"):
                port, output = servers.enter_context(_serving(content, options))
            else:
                output = _run(content, port, options)
    if write:
        for block, output in reversed(outputs.items()):
            lines = "".join(line.rstrip() + "\n" for line in output.splitlines())
            text = text[: block.start(2)] + lines + text[block.end(2) :]
        page.write_text(text, "utf-8")
        return len(outputs)
    for block, output in outputs.items():
        if not shows(block[2], output):
            raise TutorialError(f"{page.name} shows\n{block[2]}\nbut the output is\n{output}")
    return len(outputs)


def shows(shown, output):
    """Whether the output is what a page shows, apart from speeds, spacing and small errors."""
    lines = _lines(output)
    # Every place in the output at which the next line of the page could be.
    places = {0}
    for expected in _lines(shown):
        if expected == "...":
            places = set(range(min(places, default=len(lines) + 1), len(lines) + 1))
        else:
            places = {i + 1 for i in places if i < len(lines) and _agree(expected, lines[i])}
    return len(lines) in places


def _lines(text):
    return [" ".join(line.split()) for line in _VARYING.sub("", text).splitlines() if line.strip()]


def _agree(expected, actual):
    """Words and counts must be equal, and numbers with a fraction close."""
    pairs = itertools.zip_longest(_NUMBER.split(expected), _NUMBER.split(actual), fillvalue="")
    return all(
        a == b or (i % 2 and "." in a and "." in b and _are_close(a, b))
        for i, (a, b) in enumerate(pairs)
    )


def _are_close(a, b):
    a, b = (float(number.replace(",", "")) for number in (a, b))
    return abs(a - b) <= _TOLERANCE * max(1, a)


def _run(commands, port, options):
    if _PAGES_PORT in commands:
        if port is None:
            raise TutorialError(f"The page has started no server for\n{commands}")
        commands = commands.replace(_PAGES_PORT, port)
    done = subprocess.run(["bash", "-e", "-o", "pipefail", "-c", commands], **options)
    if done.returncode:
        raise TutorialError(f"{commands}ended with status {done.returncode}:\n{done.stdout}")
    return done.stdout


@contextlib.contextmanager
def _serving(command, options):
    """Gives the server's port and what it has printed, once it is ready."""
    with subprocess.Popen([*shlex.split(command), "--port", "0"], **options) as server:
        try:
            output = ""
            while "Serving version" not in output:
                if not (line := server.stdout.readline()):
                    raise TutorialError(f"{command}has ended:\n{output}")
                output += line
            yield re.search(r"127\.0\.0\.1(:\d+)", output)[1], output
        finally:
            server.kill()


def main():
    parser = argparse.ArgumentParser(description="Follows tutorials as a reader does.")
    parser.add_argument("pages", nargs="+", type=Path, metavar="PAGE")
    parser.add_argument("--write", action="store_true", help="put the real output into the pages")
    arguments = parser.parse_args()
    for page in arguments.pages:
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            try:
                count = follow(page, Path(folder), write=arguments.write)
            except TutorialError as error:
                sys.exit(str(error))
        print(f"{page.name}: {count} outputs in {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
