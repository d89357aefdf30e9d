"""The user's handle on a training run. It checks arguments, and leaves the work to its parts."""

import contextlib
import dataclasses
import json
import math
import numbers
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal

import equinox as eqx
import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from oarlock._base.checks import check_choice, check_integer, check_optimizer
from oarlock._base.types import Json, JsonObject, PyTree
from oarlock._compat import first_device
from oarlock.embedding import Embedding
from oarlock.models.metrics import Metrics
from oarlock.runtime.joining import connect
from oarlock.runtime.messages import first_of
from oarlock.runtime.placing import automatic
from oarlock.tracer import FirstBad
from oarlock.tracer.session import Session, from_environment
from oarlock.training import _optimizers
from oarlock.training._averaging import Averager, Averaging
from oarlock.training._best import BestWeights
from oarlock.training._data import Data, DataTracker
from oarlock.training._diagnosis import Diagnosis
from oarlock.training._early_stopping import EarlyStopping
from oarlock.training._export import export
from oarlock.training._feed import FEEDS, Feed, Feeder
from oarlock.training._hooks import Hook
from oarlock.training._loop import Call, Loop, Parts
from oarlock.training._model import LossFunction, Model, PredictionFunction
from oarlock.training._run import Run
from oarlock.training._saving import Checkpoints
from oarlock.training._state import StateLayout, initial_dense_state, trained_mask
from oarlock.training._steps import Steps, StepSettings
from oarlock.training._warm_start import WarmStart, warm_started
from oarlock.training._wrappers import check_reaches_tables
from oarlock.training.folder import Folder
from oarlock.training.periods import NEVER, Period


class Trainer:
    """Trains, evaluates and exports any JAX model, with or without tables.

    The trainer holds the model's state. If `folder` has checkpoints, it starts from the latest one.
    With several processes, every process makes a trainer and calls the same methods on it.

    A batch is a pytree of arrays with a first axis of rows. With an embedding it is a dict, whose
    "ids" reach your functions as "vectors", "sequence_lengths" and "sequence_masks". Outside
    training, `batch["top_k"](table, queries, k)` searches a table. Batches may have any size.

    Args:
        loss: `loss(params, batch, key)` gives each row's loss, or `(losses, outputs)`, or
            `(losses, outputs, params)` to change parameters such as batch statistics. It gets the
            whole batch, or one micro-batch. `key` is None in evaluation. Return a `Loss` in place
            of the losses to give them weights, or to log more figures.
        params: Any pytree. The trainer copies it, and trains its floating-point arrays.
        optimizer: The optimizer of `params`. It may be anything with Optax's `init` and `update`.
        untrained: A regular expression that is searched for in each parameter's name, such as
            "params/norm/mean". Matching parameters are not trained. The loss function may change
            only those.
        embedding: The model's tables, which have optimizers of their own.
        mesh: Batches are split over all of its devices. None is the embedding's, or all devices.
        folder: Where checkpoints and metrics go. It is a path, or an s3:// or gs:// URL.
        seed: Seeds the tables' initial values and each step's `key`.
        config: Your own settings, as JSON values. A run refuses to resume if they have changed.
        warm_start: Where the initial values come from, if the folder has no checkpoint.
        averaging: Keeps a moving average of the weights, which evaluation, `predict` and `export`
            then use.
        evaluation: `evaluation(params, batch)` takes the place of `loss` in evaluation, which may
            then have batches of another form.
        metrics: Makes an object with `update(*outputs)` and `result()`, as `BinaryMetrics` does.
        feed: "global" if every process reads every batch, "per_process" if each reads its share
            of any length, or "broadcast" if process 0 alone reads.
        steps_per_loop: How often hooks run and a line is logged: a number of steps, or a time
            such as "30s", "5m" or "1h".
        save_every: How often the run is saved, in the same form.
        keep: How many of the latest checkpoints stay, besides the best.
        micro_batches: Adds up the gradients of this many parts of each batch, one at a time.
        clip_norm: Scales each step's gradients down to this L2 norm, which is taken over the dense
            weights and the tables together, with a repeated id's gradients summed first.
        pad_batches: Whether your functions may see a short batch padded with copies of its rows,
            which saves compiling them for its size. With None they do only if the trainer can
            prove that no row affects another. With True you promise that no row does, or that
            you mask the padding with `batch["is_real"]`.
        bfloat16: Your functions get vectors and trained parameters as bfloat16 copies.
        skip_non_finite: Skips a step whose loss or gradients are not finite. Otherwise such a step
            raises a FloatingPointError, which names the line to blame and a file with the batch.
        quiet: Does not print that a call has nothing left to train.

    Raises:
        ValueError: If the tables cannot fit, if a table with keys is to be averaged, or if the
            folder has a run with another seed, config, averaging or shapes.

    Example:
        >>> import numpy as np, optax, oarlock as ol
        >>> def loss(params, batch, key):
        ...     return (batch["x"] @ params["w"] - batch["y"]) ** 2
        >>> x = np.float32([[1, 0], [0, 1]] * 4)
        >>> batches = [{"x": x, "y": x @ [2.0, -1.0]}]
        >>> trainer = ol.Trainer(loss, {"w": np.zeros(2)}, optax.sgd(0.5))
        >>> trainer.train(batches, epochs=20)
        >>> np.round(trainer.params["w"], 2).tolist()
        [2.0, -1.0]
    """

    def __init__(
        self,
        loss: LossFunction,
        params: PyTree,
        optimizer: optax.GradientTransformation,
        *,
        untrained: str | None = None,
        embedding: Embedding | None = None,
        mesh: Mesh | None = None,
        folder: str | os.PathLike[str] | None = None,
        seed: int = 0,
        config: Mapping[str, Json] | None = None,
        warm_start: WarmStart | None = None,
        averaging: Averaging | None = None,
        evaluation: PredictionFunction | None = None,
        metrics: Callable[[], Metrics] | None = None,
        feed: Feed = "global",
        steps_per_loop: int | str = "1s",
        save_every: int | str = "10m",
        keep: int = 5,
        micro_batches: int = 1,
        clip_norm: float | None = None,
        pad_batches: bool | None = None,
        bfloat16: bool = False,
        skip_non_finite: bool = False,
        quiet: bool = False,
    ) -> None:
        arrays, static = eqx.partition(params, eqx.is_array)
        is_trained = trained_mask(arrays, untrained)
        _check_parts(is_trained, optimizer, embedding, metrics, warm_start, averaging)
        check_choice("feed", feed, FEEDS)
        check_choice("pad_batches", pad_batches, (None, True, False))
        loop_period = Period.parse("steps_per_loop", steps_per_loop)
        save_period = Period.parse("save_every", save_every)
        keep = check_integer("keep", keep, 1)
        seed = check_integer("seed", seed, 0, 2**32 - 1)
        micro_batches = check_integer("micro_batches", micro_batches, 1)
        settings = StepSettings(
            micro_batches, _checked_clip(clip_norm), skip_non_finite, pad_batches
        )
        stored_config = _as_json({"seed": seed, "config": dict(config or {})})
        if averaging is not None:
            stored_config |= _as_json({"averaging": dataclasses.asdict(averaging)})
        trace_settings = from_environment()
        if folder is not None and not isinstance(folder, Folder):
            folder = Folder(folder)

        mesh = _mesh_for(mesh, embedding)
        connect(mesh)
        replicated = NamedSharding(mesh, P())
        table_key, step_key = jax.random.split(jax.random.key(np.uint32(seed)))
        dense = initial_dense_state(arrays, is_trained, optimizer, step_key, replicated)
        is_averaged = None if averaging is None else is_trained
        layout = StateLayout(dense, embedding, replicated, folder is not None, is_averaged)
        model = Model(loss, static, is_trained, embedding, bfloat16, evaluation)
        steps = Steps(
            model, optimizer, settings, layout.shardings._replace(average=None), replicated
        )
        feeder = Feeder(mesh, embedding, feed, micro_batches)
        averager = None
        if averaging is not None:
            averager = Averager(averaging, is_trained, embedding, layout.shardings)
        run = Run(dense, layout, steps, feeder, folder, metrics, averager)
        # The run must hold the only reference, so that a restore can free this state first.
        del dense

        self._run = run
        self._optimizer = optimizer
        self._loop: Loop | None = None
        self._has_checked_wrappers = False
        checkpoints = None
        if folder is not None:
            checkpoints = Checkpoints(run, folder, keep, stored_config, self._optimizer_describer())
        if checkpoints is not None and first_of(checkpoints.folder.checkpoints.steps):
            checkpoints.restore("latest")
        else:
            _initialize(run, warm_start, table_key)
        tracing = None
        if trace_settings is not None:
            tracing = Session(steps.train_one, trace_settings, folder.location if folder else None)
        self._parts = Parts(
            run=run,
            data=DataTracker(feed, was_cut_off=run.progress.is_within_a_call),
            checkpoints=checkpoints,
            best=BestWeights(run, checkpoints),
            diagnosis=Diagnosis(run),
            tracing=tracing,
            steps_per_loop=loop_period,
            save_every=save_period,
            quiet=quiet,
        )

    @property
    def step(self) -> int:
        """The number of steps so far."""
        return self._run.progress.step

    @property
    def params(self) -> PyTree:
        """The parameters. The next step consumes these arrays, so copy what you want to keep."""
        return eqx.combine(self._run.state.params, self._run.steps.model.static)

    @property
    def optimizer_state(self) -> PyTree:
        """The state of the dense optimizer. The next step consumes it."""
        return self._run.state.optimizer

    @property
    def tables(self) -> PyTree:
        """The embedding's state, for its `weights` and `slots`. The next step consumes it."""
        return self._run.state.tables

    @property
    def mesh(self) -> Mesh:
        """The mesh of the devices that the trainer uses."""
        return self._run.feeder.mesh

    @property
    def embedding(self) -> Embedding | None:
        """The embedding that the trainer was given, or None."""
        return self._run.feeder.embedding

    @property
    def best(self) -> JsonObject | None:
        """The record of the best validation on the latest validation data, or None."""
        best = self._run.progress.best
        return None if best is None else dict(best)

    def train(
        self,
        data: Data,
        *,
        name: str | None = None,
        epochs: int | None = None,
        max_steps: int | None = None,
        steps: int | None = None,
        validation: Data | None = None,
        validate_every: int | None = None,
        early_stopping: EarlyStopping | None = None,
        hooks: Sequence[Hook] = (),
    ) -> None:
        """Trains on `data` from where the run has left it, or from its start if it is new.

        Training ends at the first limit that it reaches, and the run is then saved. SIGTERM and
        Ctrl-C save it and then exit.

        Args:
            data: A collection of batches, a function from the epoch (from 0) to its batches, or
                an iterator, which has one epoch. After a restart, used batches are read and
                dropped, unless they are a `Sequence` or an iterator with a state, as Grain's.
            name: The name under which the run remembers its position in this data. Without a name,
                the data is recognised by its first batch and its length.
            epochs: The total number of passes over this data, so a finished call does nothing.
            max_steps: The total number of steps of the run.
            steps: The number of further steps to take in this call.
            validation: Data to evaluate after each epoch, and at the limit.
            validate_every: Validates after this many steps instead of after each epoch.
            early_stopping: Says which validation is the best, and when to stop. Without it, the
                best validation is the one with the lowest loss.
            hooks: Their methods are called during this training.

        Raises:
            FloatingPointError: A step, the weights or the validation loss are not finite.
            OSError: A save has failed. Earlier checkpoints are untouched.
            ValueError: The folder is in use or was trained with other optimizers, or the optimizer
                has a wrapper that would skip the tables.
        """
        last_step = min(_limit("max_steps", max_steps), self.step + _limit("steps", steps))
        last_epoch = _limit("epochs", epochs)
        if isinstance(validation, Iterator) or (isinstance(data, Iterator) and (epochs or 0) > 1):
            raise TypeError(
                "An iterator cannot start again for the next epoch or validation. Pass a list, or "
                "a function that makes one: lambda epoch: batches()."
            )
        if isinstance(data, Iterator):
            last_epoch = min(last_epoch, 1)
        stops_early = early_stopping is not None and early_stopping.patience is not None
        if last_step == last_epoch == NEVER and not stops_early:
            raise ValueError("Say how long to train: give epochs, max_steps or steps.")
        if validation is None and (early_stopping or validate_every):
            raise ValueError("early_stopping and validate_every need validation data.")
        if not isinstance(name, str | None):
            raise TypeError(f"name must be a string, got {name!r}.")
        for hook in hooks:
            if not isinstance(hook, Hook):
                raise TypeError(f"A hook must be an instance of a Hook subclass, got {hook!r}.")
        period = None
        if validate_every is not None:
            period = Period(check_integer("validate_every", validate_every, 1))
        rule = early_stopping or EarlyStopping(patience=None)
        call = Call(data, name, last_step, last_epoch, validation, period, rule, hooks)

        self._check_idle("train")
        self._check_optimizer()
        self._parts.best.are_wanted = validation is not None
        self._loop = Loop(self._parts, call, self)
        try:
            self._loop.run()
        finally:
            self._loop = None

    def stop(self) -> None:
        """Makes `train` save and return. Call it from a hook or another thread, in any process."""
        loop = self._loop
        if loop is not None:
            loop.stop()

    def evaluate(self, data: Data, name: str | None = None) -> JsonObject:
        """Measures the current weights, or their average, on every row of `data`, exactly once.

        Args:
            data: Batches, in any form that `train` takes.
            name: If given, the result is also logged under this name.

        Returns:
            "rows", the mean "loss", and the metrics. A figure that is not finite is None.
        """
        evaluation = self._run.evaluate(data)
        assert evaluation is not None
        if name is not None:
            self._run.log(self._run.record(name, evaluation.metrics))
        return evaluation.metrics

    def predict(self, function: PredictionFunction, data: Data) -> Iterator[PyTree]:
        """Applies a function to each batch, with the current weights or their average.

        Args:
            function: `function(params, batch)` gives arrays with a first axis of rows.
            data: Batches, in any form that `train` takes.

        Yields:
            The results as NumPy arrays, for each batch that this process has given.
        """
        return self._run.predict(function, data)

    def outputs(self, data: Data, *, batch_size: int = 0) -> Iterator[PyTree]:
        """Yields the loss function's outputs in evaluation.

        Unlike `predict`, this reuses the program that `evaluate` has compiled.

        Args:
            data: Batches, in any form that `train` takes.
            batch_size: Smaller batches are padded to this size, to reuse its compiled program.

        Yields:
            The outputs as NumPy arrays, for each batch of all processes together.
        """
        return self._run.outputs(data, batch_size)

    def diagnose(self, batch: PyTree) -> FirstBad | None:
        """Finds the first NaN or infinity that would spoil the next step, and changes nothing.

        Args:
            batch: The step's batch, such as one that `load_batch` has read.

        Returns:
            Where the value began, or None if the step would be finite.
        """
        with self._run.feeder.prefetched([batch], self._run.progress.batch_size) as batches:
            _, first_bad = self._parts.diagnosis.replay(next(batches))
        return first_bad

    def restore(self, step: int | Literal["latest", "best"] = "latest") -> None:
        """Takes the state from one of the folder's checkpoints.

        Args:
            step: The checkpoint's step, "latest" or "best". If the latest or the best is damaged,
                an earlier one is taken, with a warning.

        Raises:
            ValueError: There is no folder, or no such checkpoint.
        """
        if self._parts.checkpoints is None:
            raise ValueError("This trainer has no folder to restore from.")
        self._check_idle("restore")
        self._parts.checkpoints.restore(step)
        self._parts.best.note_restore()

    def best_weights(self) -> contextlib.AbstractContextManager[None]:
        """Opens a `with` block in which the trainer has the weights that `export` would write.

        Those are the weights of the best validation, unless `restore` has chosen others since, or
        the last `train` had no validation. From a hook they are the current ones. With `averaging`
        they are the average at that step, which `params` and `tables` then give too. Within the
        block you can evaluate and predict, and afterwards the trainer is as it was.
        """
        return self._parts.best.in_place(is_training=self._loop is not None)

    def export(
        self,
        function: PredictionFunction,
        example: PyTree,
        out: str | os.PathLike[str],
        *,
        int8: bool = False,
        base: str | os.PathLike[str] | None = None,
    ) -> None:
        """Writes a function and the `best_weights`, for `oarlock.serving.load`.

        Args:
            function: `function(params, batch)` gives arrays with a first axis of rows. It must
                trace for any number of rows.
            example: A batch of any size.
            out: A new or empty folder, or an s3:// or gs:// URL.
            int8: Stores the tables in 8 bits, in about a quarter of the room.
            base: An earlier export, so that only the rows that differ from it are written. If `out`
                is named by a number, the default is the version before it. Either export can still
                be copied or deleted alone.

        Raises:
            FloatingPointError: A parameter is not finite.
            ValueError: A table is not finite, `out` is in use, `base` is not an export, or the
                function works for only one size of batch.
        """
        with self.best_weights():
            self._run.check_finite()
            export(self._run, function, example, out, int8, base)

    def _optimizer_describer(self) -> Callable[[], JsonObject]:
        # This does not capture the trainer, so that dropping the trainer frees its state at once.
        run = self._run
        optimizer = self._optimizer

        def describe() -> JsonObject:
            clip_norm = run.steps.settings.clip_norm
            return _optimizers.describe(optimizer, _trained(run), run.feeder.embedding, clip_norm)

        return describe

    def _check_optimizer(self) -> None:
        tables = self.embedding.tables.values() if self.embedding else ()
        if not self._has_checked_wrappers and any(t.optimizer is not None for t in tables):
            check_reaches_tables(self._optimizer, _trained(self._run))
            self._has_checked_wrappers = True
        if self._parts.checkpoints is not None:
            self._parts.checkpoints.check_same_optimizers()

    def _check_idle(self, method: str) -> None:
        if self._loop is not None:
            raise ValueError(f"{method}() cannot be called during train(). A hook can call stop().")
        if self._run.averager is not None and self._run.state.average is None:
            raise ValueError(f"With averaging, {method}() cannot be called within best_weights().")


def _initialize(run: Run, warm_start: WarmStart | None, table_key: jax.Array) -> None:
    """Give a run that has only its fresh dense state the rest of its initial values."""
    embedding = run.feeder.embedding
    if warm_start is not None:
        run.state = warm_started(warm_start, run.state, embedding, table_key)
    elif embedding is not None:
        run.state = run.state._replace(tables=embedding.init(table_key))
    run.state = run.state._replace(average=run.layout.initial_average())
    run.state = jax.device_put(run.state, run.layout.shardings)


def _trained(run: Run) -> PyTree:
    return eqx.filter(run.state.params, run.steps.model.is_trained)


def _limit(name: str, value: int | None) -> int:
    return NEVER if value is None else check_integer(name, value, 0)


def _checked_clip(clip_norm: float | None) -> float | None:
    if clip_norm is None:
        return None
    if isinstance(clip_norm, bool) or not isinstance(clip_norm, numbers.Real):
        raise TypeError(f"clip_norm must be a number, got {clip_norm!r}.")
    if not 0 < clip_norm < math.inf:
        raise ValueError(f"clip_norm must be above 0 and finite, got {clip_norm}.")
    return float(clip_norm)


def _as_json(config: JsonObject) -> JsonObject:
    """The settings as a checkpoint would give them back, so that the two can be compared."""

    def from_array(value: object) -> Json:
        if not hasattr(value, "tolist"):
            raise TypeError(f"config must hold JSON values, got {value!r}.")
        return value.tolist()

    return json.loads(json.dumps(config, allow_nan=False, default=from_array))


def _check_parts(
    is_trained: PyTree,
    optimizer: object,
    embedding: object,
    metrics: object,
    warm_start: object,
    averaging: object,
) -> None:
    check_optimizer(optimizer)
    if not isinstance(embedding, Embedding | None):
        raise TypeError(f"embedding must be an oarlock.Embedding, got {type(embedding).__name__}.")
    if not isinstance(warm_start, WarmStart | None):
        raise TypeError(f"warm_start must be a WarmStart(source), got {type(warm_start).__name__}.")
    if not isinstance(averaging, Averaging | None):
        raise TypeError(f"averaging must be an Averaging(decay), got {type(averaging).__name__}.")
    if metrics is not None and not callable(metrics):
        raise TypeError(
            "metrics must make a new object for each evaluation. Pass the class, not an instance."
        )
    if embedding is None and not any(jax.tree.leaves(is_trained)):
        raise ValueError("params has no floating-point array to train. Python numbers stay fixed.")


def _mesh_for(mesh: Mesh | None, embedding: Embedding | None) -> Mesh:
    """The mesh to train on. With an embedding it has to be the embedding's."""
    if embedding is None:
        return automatic(mesh)
    table_mesh = embedding.mesh or Mesh([first_device()], "replica")
    if table_mesh != automatic(table_mesh):
        raise ValueError(
            "A trainer leaves sharding to the compiler, but the embedding's mesh has explicit "
            "axes, as jax.make_mesh gives. Make it with jax.sharding.Mesh(devices, names)."
        )
    lacks_processes = jax.process_count() > 1 and not table_mesh.is_multi_process
    if lacks_processes or (mesh is not None and mesh != table_mesh):
        raise ValueError("Give the Embedding the mesh to train on, with every process's devices.")
    return table_mesh
