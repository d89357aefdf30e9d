"""Logs for a folder in an object store, which cannot append to a file.

They grow in a local folder, and are copied to the store whole from time to time.
"""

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
    """A local place in which to write a folder's logs.

    Args:
        folder: A local folder, which needs no copying, or a URL.
        check: Raises an OSError if the store's files must not be written any more.

    Attributes:
        path: Where to write. For a local folder it is that folder itself.
    """

    def __init__(self, folder: remote.Location, check: Callable[[], None] = lambda: None) -> None:
        self._folder = folder
        self._check = check
        self._is_remote = remote.is_remote(folder)
        if self._is_remote:
            self.path = Path(tempfile.mkdtemp(prefix="oarlock-"))
            weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)
        else:
            self.path = Path(folder)
        #: Each file's modification time and size when it was last copied.
        self._pushed: dict[Path, tuple[int, int]] = {}
        self._pushing = threading.Lock()

    @contextlib.contextmanager
    def kept(self, log: str) -> Iterator[None]:
        """Fetch the file named `log`, to be added to. Push now and then, and at the end."""
        if not self._is_remote:
            yield
            return
        (self.path / log).unlink(missing_ok=True)
        with contextlib.suppress(FileNotFoundError):
            (self.path / log).write_bytes(remote.read(remote.join(self._folder, log)))
        has_ended = threading.Event()

        def push_until_the_end() -> None:
            while not has_ended.wait(_PUSH_EVERY_S):
                # A passing outage need not end the run. The last push reports one that stays.
                with contextlib.suppress(OSError):
                    self.push()

        threading.Thread(target=push_until_the_end, name="oarlock-mirror", daemon=True).start()
        try:
            yield
        except BaseException:
            # A failure to push must not hide the error that ended the block.
            with contextlib.suppress(OSError):
                self.push()
            raise
        else:
            self.push()
        finally:
            has_ended.set()

    def push(self) -> None:
        """Copy the files that have changed to the store."""
        if not self._is_remote:
            return
        with self._pushing:
            self._check()
            # A name with a dot first is a file that is still being written.
            for file in self.path.glob("[!.]*"):
                status = file.stat()
                version = (status.st_mtime_ns, status.st_size)
                if self._pushed.get(file) != version:
                    remote.write(remote.join(self._folder, file.name), file.read_bytes())
                    self._pushed[file] = version
