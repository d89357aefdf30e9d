"""Hooks that profile a training run."""

import os
import socket
import warnings
from typing import TYPE_CHECKING

import jax

from oarlock._base.checks import check_integer, describe_error
from oarlock._base.types import JsonObject
from oarlock.profiler import sessions
from oarlock.profiler.capturing.recording import BusyError, Recording, save
from oarlock.runtime.messages import first_of, gather
from oarlock.training._hooks import AnyTrainer, Hook
from oarlock.training.periods import NEVER

if TYPE_CHECKING:
    from oarlock.profiler.capturing.rpc import Server


class Profiling(Hook):
    """Profiles some steps in every process, for `oarlock.profiler.read` or TensorBoard.

    A profile that cannot be taken or written is a warning, and training goes on.

    Args:
        folder: The capture goes under its plugins/profile/.
        start: How many steps of this call of `train` come first. The first ones compile.
        steps: How many to profile, unless training ends sooner.

    Attributes:
        path: The capture's folder once it is written, and None until then.
    """

    def __init__(self, folder: str | os.PathLike[str], *, start: int = 10, steps: int = 20) -> None:
        self._folder = os.fspath(folder)
        self._start = check_integer("start", start, 0)
        self._steps = check_integer("steps", steps, 1)
        self.path: str | None = None
        #: The steps after which it is still to start and to stop. They are the same in every
        #: process, whatever fails there, as they end the device loops.
        self._due: list[int] = []
        self._recording: Recording | None = None
        self._session = ""

    def begin(self, trainer: AnyTrainer) -> None:
        sessions.prepare(self._folder)
        self.path = None
        first = trainer.step + self._start
        self._due = [first, first + self._steps]
        self._advance(trainer)

    def after_loop(self, trainer: AnyTrainer, record: JsonObject) -> None:
        self._advance(trainer)

    def _steps_left(self, step: int) -> int:
        return max(self._due[0] - step, 1) if self._due else NEVER

    def _leave(self) -> None:
        from oarlock.profiler.formats.xplane import has_operations

        recording = self._recording
        if recording is None:
            return
        self._recording = None
        try:
            data = recording.stop()
            # Training may have ended just as the profile began.
            if has_operations(data):
                save(self._session, data)
                self.path = self._session
        except OSError as error:
            warnings.warn(f"The run lacks a profile. {describe_error(error)}", stacklevel=1)

    def _advance(self, trainer: AnyTrainer) -> None:
        """Start or stop the recording, if the run has reached the step for that."""
        if not self._due:
            return
        # A loop's record comes from one device, and the others may still be at work.
        jax.block_until_ready(trainer._run.state)
        if trainer.step < self._due[0]:
            return
        del self._due[0]
        if not self._due:
            self._leave()
            return
        try:
            name = first_of(lambda: sessions.new_session(self._folder))
            self._session = sessions.session_path(self._folder, name)
            self._recording = Recording()
        except (BusyError, OSError) as error:
            warnings.warn(f"No profile is taken. {describe_error(error)}", stacklevel=1)


class ProfileServer(Hook):
    """Runs `oarlock.profiler.start_server` while training lasts.

    Args:
        address: A port on loopback, or HOST:PORT. Processes on one machine take the ports from
            that one up, and port 0 takes any that is free.

    Attributes:
        address: Where this process listens, from `begin` on.
    """

    def __init__(self, address: str | int) -> None:
        from oarlock.profiler.capturing.rpc import parse_address

        self._host, self._port = parse_address(address, to_listen=True)
        self.address: str | None = None
        self._server: Server | None = None

    def begin(self, trainer: AnyTrainer) -> None:
        from oarlock.profiler.capturing.server import start_server

        machine = socket.gethostname()
        earlier_on_machine = gather(machine)[: jax.process_index()].count(machine)
        port = 0 if self._port == 0 else self._port + earlier_on_machine
        self._server = start_server(f"{self._host}:{port}")
        self.address = self._server.address

    def _leave(self) -> None:
        if self._server is not None:
            self._server.close()
            self._server = None
