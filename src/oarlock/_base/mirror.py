"""Logs in an object store, which cannot append: they grow in a local folder, and are copied."""

import contextlib
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

from oarlock._base import remote

_PUSH_EVERY_S = 30


class Mirror:
    """Write under `path`, which for a local folder is that folder itself.

    Args:
        check: Raises an OSError if the store's files must not be written any more.
    """

    def __init__(self, folder: remote.Location, check: Callable[[], None] = lambda: None) -> None:
        self._folder, self._check = folder, check
        self._is_remote = remote.is_remote(folder)
        self.path = Path(tempfile.mkdtemp(prefix="oarlock-") if self._is_remote else folder)
        if self._is_remote:
            weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)
        self._pushed: dict[Path, tuple[int, int]] = {}
        self._turn = threading.Lock()

    @contextlib.contextmanager
    def kept(self, log: str) -> Iterator[None]:
        """Fetches the file `log`, to be added to. Pushes now and then, and at the end."""
        if not self._is_remote:
            yield
            return
        (self.path / log).unlink(missing_ok=True)
        with contextlib.suppress(FileNotFoundError):
            (self.path / log).write_bytes(remote.read(remote.join(self._folder, log)))
        has_ended = threading.Event()

        def follow() -> None:
            while not has_ended.wait(_PUSH_EVERY_S):
                # A passing outage need not end the run. The last push reports one that stays.
                with contextlib.suppress(OSError):
                    self.push()

        threading.Thread(target=follow, name="oarlock-mirror", daemon=True).start()
        try:
            yield
        except BaseException:
            with contextlib.suppress(OSError):
                self.push()
            raise
        else:
            self.push()
        finally:
            has_ended.set()

    def push(self) -> None:
        """Copy the files that have changed."""
        if not self._is_remote:
            return
        with self._turn:
            self._check()
            # A name with a dot first is a file that is still being written.
            for file in self.path.glob("[!.]*"):
                status = file.stat()
                if self._pushed.get(file) != (version := (status.st_mtime_ns, status.st_size)):
                    remote.write(remote.join(self._folder, file.name), file.read_bytes())
                    self._pushed[file] = version
