"""Keeps a second run out of a folder where the system has no lock, as in an object store.

A *lease* is a numbered file that its holder rewrites every few seconds. A newcomer watches the
highest one. If that changes, its holder is alive. If it stays as it is, the holder has died, and
the newcomer creates the next number with a conditional write, which only one can win. No clocks of
different machines are compared.
"""

import contextlib
import itertools
import re
import sys
import threading
import time
import uuid
from pathlib import Path

from oarlock._base import remote

_PREFIX = ".oarlock.lease-"
_RENEW_EVERY_S = 4
#: A lease that has not changed for this long has lost its holder.
_EXPIRY_S = 20
_POLL_S = 0.5


def is_lease(name: str) -> bool:
    """Whether a file in the folder is a lease, or a half-written renewal of one."""
    return _PREFIX in name


def in_use(folder: remote.Location) -> ValueError:
    """The error for a folder that another run has."""
    return ValueError(f"Another run is using {folder}. Stop it first, or choose another folder.")


class Lease:
    """This run's hold on a folder, from now until `release`.

    Raises:
        ValueError: A live run has the folder.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._holder = uuid.uuid4().hex.encode()
        self._is_released = threading.Event()
        last = self._highest_number()
        if last is not None:
            self._wait_for_expiry(last)
        self._number = 0 if last is None else last + 1
        try:
            remote.create(self._file(self._number), self._holder)
        except FileExistsError:
            raise in_use(folder) from None
        self._remove_older_ones()
        self._renewing = threading.Thread(target=self._renew, name="oarlock-lease", daemon=True)
        self._renewing.start()

    def check(self) -> None:
        """Raise an OSError if this run was frozen for so long that another has taken over."""
        with contextlib.suppress(FileNotFoundError):
            is_ours = remote.read(self._file(self._number)).startswith(self._holder)
            if is_ours and self._highest_number() == self._number:
                return
        raise OSError(f"Another run has taken over {self._folder}, so this one stops.")

    def release(self) -> None:
        """Let the next run in at once. If the store is out of reach, the lease just expires."""
        self._is_released.set()
        self._renewing.join()
        with contextlib.suppress(OSError):
            self.check()
            remote.remove_file(self._file(self._number))

    def _wait_for_expiry(self, number: int) -> None:
        print(
            f"Waiting up to {_EXPIRY_S} s to see whether another run still uses {self._folder}.",
            file=sys.stderr,
        )
        deadline = time.monotonic() + _EXPIRY_S
        try:
            first_seen = remote.read(self._file(number))
            while time.monotonic() < deadline:
                time.sleep(_POLL_S)
                if remote.read(self._file(number)) != first_seen:
                    raise in_use(self._folder)
        except FileNotFoundError:
            # Its holder has ended, unless a third run has taken over meanwhile.
            if self._highest_number() is not None:
                raise in_use(self._folder) from None

    def _renew(self) -> None:
        for count in itertools.count():
            if self._is_released.wait(_RENEW_EVERY_S):
                return
            # A passing outage need not end the run, and a lost lease shows at the next save.
            with contextlib.suppress(OSError):
                self.check()
                remote.write(self._file(self._number), b"%b %d" % (self._holder, count))

    def _remove_older_ones(self) -> None:
        for name, number in self._leases().items():
            if number < self._number:
                with contextlib.suppress(FileNotFoundError):
                    remote.remove_file(remote.join(self._folder, name))

    def _highest_number(self) -> int | None:
        whole = [number for name, number in self._leases().items() if name.startswith(_PREFIX)]
        return max(whole, default=None)

    def _leases(self) -> dict[str, int]:
        """The number in each name that `is_lease`."""
        pattern = re.compile(f".*{re.escape(_PREFIX)}([0-9]+)")
        matches = map(pattern.fullmatch, remote.names(self._folder))
        return {match[0]: int(match[1]) for match in matches if match}

    def _file(self, number: int) -> str | Path:
        return remote.join(self._folder, f"{_PREFIX}{number}")
