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
            state = self._run.state_to_evaluate()
            self._copy = HostCopy((state.params, state.tables))

    def note_restore(self) -> None:
        """Call when the user has restored a checkpoint, whose best may be another."""
        self.are_wanted = False
        self._copy = None

    @contextlib.contextmanager
    def in_place(self, is_training: bool) -> Iterator[None]:
        """Within this the run has the weights to export, averaged if it keeps an average.

        They are the best ones with their step, if those are wanted and the run is not training.
        """
        run = self._run
        best = run.progress.best
        with contextlib.ExitStack() as undo:
            is_wanted = self.are_wanted and not is_training
            if is_wanted and best is not None and best["step"] != run.progress.step:
                self._bring_back(best["step"], undo)
            if run.state.average is not None:
                undo.callback(setattr, run, "state", run.state)
                run.state = run.state_to_evaluate()
            yield

    def _bring_back(self, step: int, undo: contextlib.ExitStack) -> None:
        run = self._run
        undo.callback(setattr, run, "progress", run.progress)
        if self._copy is None:
            self._restore_best(undo)
            return
        undo.callback(setattr, run, "state", run.state)
        params, tables = self._copy.on_devices()
        run.state = run.state._replace(params=params, tables=tables, average=None)
        run.progress = dataclasses.replace(run.progress, step=step)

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
