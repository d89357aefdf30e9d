"""Brings back the weights of a run's best validation for a while, as for an export."""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax

from oarlock.training._run import Run
from oarlock.training._saving import Checkpoints
from oarlock.training._state import HostCopy

#: Weights up to this size are copied to the host even if a checkpoint has them. That spares a
#: small run the programs that a restore has to compile.
_SMALL_BYTES = 2**26


class BestWeights:
    """Finds the best weights in a host copy, or else in the run's checkpoints.

    Attributes:
        are_wanted: False once the user has chosen other weights, by a restore or by training
            without validation.
    """

    def __init__(self, run: Run, checkpoints: Checkpoints | None) -> None:
        self.are_wanted = True
        self._run = run
        self._checkpoints = checkpoints
        self._copy: HostCopy | None = None

    def note_new_best(self) -> None:
        """Call when the run's present weights have become its best."""
        weights = (self._run.state.params, self._run.state.tables)
        is_small = sum(array.nbytes for array in jax.tree.leaves(weights)) <= _SMALL_BYTES
        if is_small or self._checkpoints is None:
            self._copy = HostCopy(weights)

    def note_restore(self) -> None:
        """Call when the user has restored a checkpoint, whose best may be another."""
        self.are_wanted = False
        self._copy = None

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Within this the run has its best weights and their step, if those are wanted."""
        run = self._run
        progress = run.progress
        if not self.are_wanted or progress.best is None or progress.best["step"] == progress.step:
            yield
            return
        with contextlib.ExitStack() as undo:
            undo.callback(setattr, run, "progress", progress)
            if self._copy is None:
                self._restore_best(undo)
            else:
                undo.callback(setattr, run, "state", run.state)
                params, tables = self._copy.on_devices()
                run.state = run.state._replace(params=params, tables=tables)
                run.progress = dataclasses.replace(progress, step=progress.best["step"])
            yield

    def _restore_best(self, undo: contextlib.ExitStack) -> None:
        checkpoints = self._checkpoints
        assert checkpoints is not None
        if self._run.progress == checkpoints.committed:
            # The present state can be read again, so the devices need no room for two.
            undo.callback(checkpoints.restore, self._run.progress.step)
        else:
            undo.callback(setattr, self._run, "state", self._run.state)
            undo.callback(setattr, checkpoints, "committed", checkpoints.committed)
        checkpoints.restore("best")
