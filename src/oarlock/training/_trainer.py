"""Trains, evaluates, predicts and exports any JAX model."""

import contextlib
import dataclasses
import functools
import json
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from oarlock._base.checks import check_choice, check_integer, check_optimizer, difference
from oarlock._compat import first_device
from oarlock.embedding import Embedding
from oarlock.models.metrics import Metrics
from oarlock.runtime import heartbeat
from oarlock.runtime.joining import connect
from oarlock.runtime.messages import first_of, gather
from oarlock.runtime.placing import automatic
from oarlock.storage.checkpoints import Checkpoint, restore
from oarlock.tracer import FirstBad
from oarlock.tracer.session import Session, from_environment
from oarlock.training import _optimizers
from oarlock.training._data import Data
from oarlock.training._diagnosis import Diagnosis
from oarlock.training._feed import FEEDS, Feeder, of_epoch
from oarlock.training._hooks import EarlyStopping, Hook
from oarlock.training._loop import Loop, Plan
from oarlock.training._state import (
    HostCopy,
    Layout,
    Progress,
    TrainState,
    dense_state,
    first_not_finite,
    trained_mask,
)
from oarlock.training._steps import Steps
from oarlock.training._warm import WarmStart, warm_started
from oarlock.training.folder import Folder
from oarlock.training.periods import NEVER, Period


class Trainer:
    """Holds a model's state, which it takes from the latest checkpoint in `folder` if there is one.

    A batch is a pytree of arrays with a first axis of rows. With an embedding it is a dict, whose
    "ids" reach your functions as "vectors" and "sequence_lengths". Short batches are padded with
    copies of their rows, which count for nothing; a dict gets the mask as "is_real".

    Args:
        loss: `loss(params, batch, key)` gives each row's loss, or `(losses, outputs)`, or
            `(losses, outputs, params)` to change parameters such as batch statistics. It sees all
            replicas' rows, or those of one micro-batch. `key` is None in evaluation.
        params: Any pytree. Its floating-point arrays are trained, on a copy.
        optimizer: Anything with Optax's `init` and `update`.
        untrained: A regular expression. Parameters in whose name, such as "params/norm/mean", it
            is found are not trained. Those that the loss function changes must be among them.
        mesh: Batches are split over all of its devices. None is the embedding's, or all devices.
        folder: For checkpoints and metrics: a path, or an s3:// or gs:// URL.
        config: JSON values that a resumed run must not have changed, besides the seed.
        metrics: Makes an object with `update(*outputs)` and `result()`, as `BinaryMetrics` does.
        feed: "global" if every process reads every batch, "per_process" if each reads its share
            of any length, or "broadcast" if process 0 alone reads.
        steps_per_loop, save_every: A number of steps, or a time such as "30s", "5m" or "1h".
        keep: How many of the latest checkpoints stay, besides the best.
        micro_batches: Adds up the gradients of this many parts of each batch, one at a time.
        bfloat16: Your functions get vectors and trained parameters as bfloat16 copies.
        skip_non_finite: Passes over a step that is not finite. Otherwise that is a
            FloatingPointError, which names the line to blame and the file with the batch.
    """

    def __init__(
        self,
        loss: Callable[[Any, Any, jax.Array | None], Any],
        params: Any,
        optimizer: Any,
        *,
        untrained: str | None = None,
        embedding: Embedding | None = None,
        mesh: Mesh | None = None,
        folder: str | os.PathLike[str] | None = None,
        seed: int = 0,
        config: Mapping[str, Any] | None = None,
        warm_start: WarmStart | None = None,
        metrics: Callable[[], Metrics] | None = None,
        feed: Literal["global", "per_process", "broadcast"] = "global",
        steps_per_loop: int | str = "1s",
        save_every: int | str = "10m",
        keep: int = 5,
        micro_batches: int = 1,
        bfloat16: bool = False,
        skip_non_finite: bool = False,
        quiet: bool = False,
    ) -> None:
        arrays, self._static = eqx.partition(params, eqx.is_array)
        mask = trained_mask(arrays, untrained)
        _check_parts(mask, optimizer, embedding, metrics)
        check_choice("feed", feed, FEEDS)
        self._per_loop = Period.parse("steps_per_loop", steps_per_loop)
        self._save_every = Period.parse("save_every", save_every)
        self._keep = check_integer("keep", keep, 1)
        self._metrics, self._skip_non_finite = metrics, skip_non_finite
        seed = check_integer("seed", seed, 0, 2**32 - 1)
        self._config = json.loads(
            json.dumps(
                {"seed": seed, "config": dict(config or {})}, allow_nan=False, default=_plain
            )
        )
        self._folder = folder if folder is None or isinstance(folder, Folder) else Folder(folder)
        self._loop: Loop | None = None
        self._data, self._optimizer, self._mask = Data(feed), optimizer, mask
        #: As the restored checkpoint describes them, if it does.
        self._stored_optimizers: dict[str, Any] | None = None
        #: Without a folder, these are what an export takes.
        self._best_weights: HostCopy | None = None
        self._exports_best, self._is_quiet = True, quiet
        settings = from_environment()

        mesh = _mesh_for(mesh, embedding)
        connect(mesh)
        replicated = NamedSharding(mesh, P())
        self._feeder = Feeder(
            mesh, embedding, feed, check_integer("micro_batches", micro_batches, 1)
        )
        table_key, step_key = jax.random.split(jax.random.key(np.uint32(seed)))
        self._state = dense_state(arrays, mask, optimizer, step_key, replicated)
        #: The second is what the folder has.
        self._progress, self._committed = Progress(), Progress()
        self._layout = Layout(self._state, embedding, replicated)
        self._steps = Steps(
            loss,
            self._static,
            mask,
            optimizer,
            embedding,
            micro_batches=micro_batches,
            bfloat16=bfloat16,
            skip_non_finite=skip_non_finite,
            shardings=self._layout.shardings,
            replicated=replicated,
        )
        home = None if self._folder is None else self._folder.location
        self._diagnosis = Diagnosis(self._steps, embedding, home, feed)
        self._tracing = settings and Session(self._steps.step, settings, home)
        if self._folder is not None and first_of(self._folder.checkpoints.steps):
            self._restore("latest")
            self._data = Data(feed, was_cut_off=self._progress.is_within_a_call)
            return
        if warm_start is not None:
            if not isinstance(warm_start, WarmStart):
                raise TypeError(
                    f"warm_start is a WarmStart(source), got {type(warm_start).__name__}."
                )
            self._state = warm_started(warm_start, self._state, embedding, table_key)
        elif embedding is not None:
            self._state = self._state._replace(tables=embedding.init(table_key))
        self._state = jax.device_put(self._state, self._layout.shardings)

    @property
    def step(self) -> int:
        """The number of steps so far."""
        return self._progress.step

    @property
    def params(self) -> Any:
        """The next step consumes these arrays, so copy what you want to keep."""
        return eqx.combine(self._state.params, self._static)

    @property
    def optimizer_state(self) -> Any:
        return self._state.optimizer

    @property
    def tables(self) -> Any:
        """The embedding's state, for its `weights` and `slots`."""
        return self._state.tables

    @property
    def mesh(self) -> Mesh:
        return self._feeder.mesh

    @property
    def embedding(self) -> Embedding | None:
        return self._feeder.embedding

    @property
    def best(self) -> dict[str, Any] | None:
        """The record of the best validation so far."""
        return self._progress.best and dict(self._progress.best)

    def train(
        self,
        data: Any,
        *,
        name: str | None = None,
        epochs: int | None = None,
        max_steps: int | None = None,
        steps: int | None = None,
        validation: Any = None,
        validate_every: int | None = None,
        early_stopping: EarlyStopping | None = None,
        hooks: Sequence[Hook] = (),
    ) -> None:
        """Train on `data` from where the run has left it, or from its start if it is new.

        The run is saved at the end. SIGTERM and Ctrl-C save it and then exit.

        Args:
            data: A collection of batches, a function from the epoch (from 0) to its batches, or
                an iterator, which has one epoch. After a restart, used batches are read and
                dropped, unless they are a `Sequence` or an iterator with a state, as Grain's.
            name: What the data is known by. Without one, that is its first batch and its length.
            epochs: A total for this data, so that a finished call does nothing.
            max_steps: A total for the run.
            steps: That many more. Training ends at the first limit that it reaches.
            validation: Data to evaluate after each epoch or `validate_every` steps, and at the
                limit. Without `early_stopping` the best is the one with the lowest loss.
        """
        limits = {"epochs": epochs, "max_steps": max_steps, "steps": steps}
        last = {k: NEVER if v is None else check_integer(k, v, 0) for k, v in limits.items()}
        if isinstance(validation, Iterator) or (isinstance(data, Iterator) and (epochs or 0) > 1):
            raise TypeError(
                "An iterator cannot start again for the next epoch or validation. Pass a list, or "
                "a function that makes one: lambda epoch: batches()."
            )
        if isinstance(data, Iterator):
            last["epochs"] = min(last["epochs"], 1)
        if min(last.values()) == NEVER and not (early_stopping and early_stopping.patience):
            raise ValueError("Say how long to train: give epochs, max_steps or steps.")
        if validation is None and (early_stopping or validate_every):
            raise ValueError("early_stopping and validate_every need validation data.")
        if not isinstance(name, str | None):
            raise TypeError(f"name must be a string, got {name!r}.")
        if strangers := [hook for hook in hooks if not isinstance(hook, Hook)]:
            raise TypeError(f"A hook must be an instance of a Hook subclass, got {strangers[0]!r}.")
        every = None
        if validate_every is not None:
            every = Period(check_integer("validate_every", validate_every, 1))
        last_step = min(last["max_steps"], self.step + last["steps"])
        judge = early_stopping or EarlyStopping(patience=None)
        plan = Plan(data, name, last_step, last["epochs"], validation, every, judge, hooks)
        self._check_idle("train")
        self._check_same_optimizers()
        self._exports_best = validation is not None
        self._loop = Loop(self, plan)
        try:
            self._loop.run()
        finally:
            self._loop = None

    def stop(self) -> None:
        """From a hook or another thread, in any one process: have `train` save and return."""
        if (loop := self._loop) is not None:
            loop.is_asked_to_stop = True

    def evaluate(self, data: Any, name: str | None = None) -> dict[str, Any]:
        """`rows`, the mean `loss` and the metrics, over every row. With a `name`, it logs them."""
        metrics = self._evaluate(data, lambda: False)
        assert metrics is not None
        if name is not None:
            self._log(self._record(name, metrics))
        return metrics

    def predict(self, function: Callable[[Any, Any], Any], data: Any) -> Iterator[Any]:
        """`function(params, batch)` for each batch that this process gives, as NumPy arrays."""
        with self._feeder.infeed(of_epoch(data, 0)) as infeed:
            for fed in infeed:
                result, is_real = jax.device_get(self._steps.predict(function, self._state, fed))
                heartbeat.advanced()
                rows = np.arange(len(is_real))
                if self._feeder.feed == "per_process":
                    rows = self._feeder.own_rows(len(is_real))
                if len(rows := rows[is_real[rows]]):
                    yield jax.tree.map(lambda x, rows=rows: x[rows], result)

    def outputs(self, data: Any, *, batch_size: int = 0) -> Iterator[Any]:
        """The loss function's outputs in evaluation, for each batch, as NumPy arrays.

        Smaller batches are padded to `batch_size`, so that they reuse a compiled program.
        """
        # Neither an infeed nor a device would learn of a process that has given up.
        gather(None)
        with self._feeder.infeed(of_epoch(data, 0), size=batch_size) as infeed:
            for fed in infeed:
                gather(None)
                (_, outputs), is_real = jax.device_get(self._steps.evaluate(self._state, fed))
                heartbeat.advanced()
                yield jax.tree.map(lambda x, real=is_real: x[real], outputs)

    def diagnose(self, batch: Any) -> FirstBad | None:
        """The first NaN or infinity that would spoil the next step if it had this batch.

        It changes nothing. `load_batch` reads the batch that a failed step has saved.
        """
        with self._feeder.infeed([batch], size=self._progress.batch_size) as infeed:
            return self._diagnosis.replay(self._state, next(infeed))[1]

    def restore(self, step: int | Literal["latest", "best"] = "latest") -> None:
        """Take the state from one of the folder's checkpoints."""
        if self._folder is None:
            raise ValueError("This trainer has no folder to restore from.")
        self._check_idle("restore")
        self._restore(step)
        self._exports_best, self._best_weights = False, None

    def export(
        self,
        function: Callable[[Any, Any], Any],
        example: Any,
        out: str | os.PathLike[str],
        *,
        int8: bool = False,
    ) -> None:
        """Write `function(params, batch)` and the weights, for `oarlock.serving.load`.

        The weights are those of the best validation, unless `restore` has chosen others since, or
        the last `train` had no validation. From a hook they are the current ones.

        `example` is a batch of any size. With `int8`, tables take about a quarter of the room.
        """
        from oarlock.training._export import export

        with self.best_weights():
            self._check_finite()
            export(self._steps, self._state, self._feeder.embedding, function, example, out, int8)

    def _restore(self, step: int | Literal["latest", "best"]) -> None:
        assert self._folder is not None

        def read(checkpoint: Checkpoint) -> Any:
            if change := difference(checkpoint.notes["config"], self._config):
                raise ValueError(
                    f"{checkpoint.path} was trained with {change}. "
                    "Undo that, or start a new folder."
                )
            return restore(self._layout.leaves, checkpoint), checkpoint.notes

        arrays, notes = self._folder.checkpoints.load(step, read, warnings.warn)
        # The devices need not have room for two states.
        self._state = TrainState(None, None, None, None)
        self._state, self._progress = self._layout.build(arrays), Progress(**notes["progress"])
        self._committed = Progress(**notes["progress"])
        self._stored_optimizers = notes.get("optimizers")

    @contextlib.contextmanager
    def best_weights(self) -> Iterator[None]:
        """Within this, the state has the weights of the best validation, if it is to have them."""
        best, step = self._progress.best, self.step
        if best is None or best["step"] == step or not self._exports_best or self._loop:
            yield
            return
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "_progress", self._progress)
            if self._best_weights is None and self._progress == self._committed:
                # The devices need not have room for two states.
                stack.callback(self._restore, step)
            else:
                stack.callback(setattr, self, "_state", self._state)
                stack.callback(setattr, self, "_committed", self._committed)
            if self._best_weights is None:
                self._restore("best")
            else:
                params, tables = self._best_weights.on_devices()
                self._state = self._state._replace(params=params, tables=tables)
                self._progress = dataclasses.replace(self._progress, step=best["step"])
            yield

    @functools.cached_property
    def _optimizers(self) -> dict[str, Any]:
        trained = eqx.filter(self._state.params, self._mask)
        return _optimizers.describe(self._optimizer, trained, self._feeder.embedding)

    def _check_same_optimizers(self) -> None:
        if self._folder is None or self._stored_optimizers is None:
            return
        if change := _optimizers.change(self._stored_optimizers, self._optimizers):
            raise ValueError(
                f"{self._folder.location} was trained with {change}. Undo that, or start a new "
                "folder. To go on from its weights there, pass warm_start=WarmStart(old_folder)."
            )

    def _check_finite(self) -> None:
        """Of the dense state. Tables are too large to look through, except in a save."""
        if name := first_not_finite(self._state._replace(tables=None), self._layout.never_finite):
            raise FloatingPointError(
                f"{name!r} is not finite at step {self.step}. The optimizer made it so from finite "
                "gradients: check its learning rate, also at step 0, and its epsilon."
            )

    def _say(self, text: str) -> None:
        if not (self._is_quiet or jax.process_index()):
            print(text, file=sys.stderr)

    def _evaluate(self, data: Any, is_cut_off: Callable[[], bool]) -> dict[str, Any] | None:
        # One process measures, so that all take the same decisions on any mix of hardware.
        metrics = self._metrics() if self._metrics and jax.process_index() == 0 else None
        rows, loss = 0, 0.0
        with self._feeder.infeed(of_epoch(data, 0)) as infeed:
            for fed in infeed:
                if is_cut_off():
                    return None
                result, is_real = jax.device_get(self._steps.evaluate(self._state, fed))
                heartbeat.advanced()
                losses, outputs = jax.tree.map(lambda x, real=is_real: x[real], result)
                rows, loss = rows + len(losses), loss + float(losses.sum(dtype=np.float64))
                if metrics is not None:
                    _update(metrics, outputs)
        if not rows:
            raise ValueError("The data to evaluate has no batches.")

        def summary() -> dict[str, Any]:
            values = {"loss": loss / rows, **(metrics.result() if metrics else {})}
            # JSON has no NaN.
            return {
                k: None if v is None or not math.isfinite(v) else float(v)
                for k, v in values.items()
            }

        return {"rows": rows} | first_of(summary)

    def _record(self, split: str, metrics: dict[str, Any]) -> dict[str, Any]:
        epoch = self._progress.epoch + (self._progress.batch > 0)
        return {"split": split, "step": self.step, "epoch": epoch} | metrics

    def _log(self, record: dict[str, Any]) -> None:
        if self._folder is not None:
            self._folder.log(record)

    def _check_idle(self, method: str) -> None:
        if self._loop is not None:
            raise ValueError(f"{method}() cannot be called during train(). A hook can call stop().")


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"config must hold JSON values, got {value!r}.")
    return value.tolist()


def _update(metrics: Metrics, outputs: Any) -> None:
    if outputs is None:
        raise ValueError("For metrics, the loss function must return (losses, outputs).")
    if isinstance(outputs, Mapping):
        metrics.update(**outputs)
    else:
        metrics.update(*(outputs if isinstance(outputs, tuple | list) else [outputs]))


def _check_parts(mask: Any, optimizer: Any, embedding: object, metrics: object) -> None:
    check_optimizer(optimizer)
    if not isinstance(embedding, Embedding | None):
        raise TypeError(f"embedding must be an oarlock.Embedding, got {type(embedding).__name__}.")
    if metrics is not None and not callable(metrics):
        raise TypeError(
            "metrics must make a new object for each evaluation. Pass the class itself."
        )
    if embedding is None and not any(jax.tree.leaves(mask)):
        raise ValueError("params has no floating-point array to train. Python numbers stay fixed.")


def _mesh_for(mesh: Mesh | None, embedding: Embedding | None) -> Mesh:
    if embedding is None:
        return automatic(mesh)
    own = embedding.mesh or Mesh([first_device()], "replica")
    if own != automatic(own):
        raise ValueError(
            "A trainer leaves sharding to the compiler, but the embedding's mesh has explicit "
            "axes, as jax.make_mesh gives. Make it with jax.sharding.Mesh(devices, names)."
        )
    if (mesh is not None and mesh != own) or (jax.process_count() > 1 and not own.is_multi_process):
        raise ValueError("Give the Embedding the mesh to train on, with every process's devices.")
    return own
