"""Explains a step that was not finite, by replaying it under the tracer from the intact state."""

import tempfile

import jax
import jax.numpy as jnp
from jax import Array

from oarlock._base import remote
from oarlock._base.checks import describe_error, printable
from oarlock._base.trees import by_name
from oarlock._base.types import PyTree
from oarlock.embedding.diagnosis import rows_not_finite
from oarlock.runtime import heartbeat
from oarlock.runtime.messages import gather
from oarlock.runtime.placing import to_host
from oarlock.storage.batches import encode_batch
from oarlock.tracer import FirstBad, trace
from oarlock.training._feed import DeviceBatch
from oarlock.training._run import Run
from oarlock.training._state import TrainState


class Diagnosis:
    """Replays steps of a run. All processes call its methods together."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._traced = trace(jax.jit(self._step_without_update, static_argnums=7), level=0)

    def replay(self, batch: DeviceBatch) -> tuple[dict[str, PyTree], FirstBad | None]:
        """What the next step would check with this batch, and the first cause of a bad value."""
        state = self._run.state
        cut_to = self._run.steps.training_cut(state, batch)
        checked, recorded = self._traced(
            state.params,
            state.tables,
            batch.values,
            batch.ids,
            batch.is_real,
            state.key,
            state.step,
            cut_to,
        )
        return checked, recorded.first_bad

    def explain(self, batch: DeviceBatch, step: int) -> list[str]:
        """Save the batch, and give the lines of an error: the cause, and where the batch is."""
        saved = [line for line in gather(self._save_batch(batch, step)) if line is not None]
        try:
            cause = self._cause(batch)
        except Exception as error:
            # Running out of memory here must not hide the step's own error.
            cause = f"It could not be replayed. {type(error).__name__}: {error}".splitlines()[0]
        heartbeat.advanced()
        return [cause, *saved]

    # The tracer shows the names of this method's parameters to the user.
    def _step_without_update(
        self,
        params: PyTree,
        tables: PyTree,
        batch: PyTree,
        ids: PyTree,
        is_real: Array,
        key: Array,
        step: Array,
        cut_to: int | None,
    ) -> dict[str, PyTree]:
        state = TrainState(params, None, step, key, tables)
        return self._run.steps.must_be_finite(state, DeviceBatch(batch, ids, is_real), cut_to)

    def _cause(self, batch: DeviceBatch) -> str:
        bad_rows = describe_bad_rows(self._run, batch)
        if bad_rows is not None:
            return bad_rows
        checked, first_bad = self.replay(batch)
        if first_bad is None:
            peaks = _peaks({name: checked[name] for name in ("gradients", "vector gradients")})
            name = max(peaks, key=peaks.__getitem__)
            return printable(
                f"A replay has no NaN or infinity. The largest gradient, {name}, reaches "
                f"{peaks[name]:.3g}, and the sum of the gradients' squares must fit in float32."
            )
        if first_bad.kind == "argument" and (first_bad.input or "").startswith("params"):
            return (
                f"{first_bad}\n  Unless it was among the initial values, the optimizer made it in "
                "the last step, from finite gradients. Check its learning rate and its epsilon."
            )
        return str(first_bad)

    def _save_batch(self, batch: DeviceBatch, step: int) -> str | None:
        """A line that says where this process has saved its batch, if it has one of its own."""
        process = jax.process_index()
        has_own_share = self._run.feeder.feed == "per_process" and jax.process_count() > 1
        if batch.source is None or (process != 0 and not has_own_share):
            return None
        suffix = f"-process-{process}" if has_own_share else ""
        try:
            folder = self._run.folder or tempfile.mkdtemp(prefix="oarlock-")
            path = remote.join(folder, f"bad-batch-{step}{suffix}.npz")
            remote.write(path, encode_batch(batch.source))
        except OSError as error:
            return f"The batch could not be saved. {describe_error(error)}"
        return f"The batch is saved in {path}, for oarlock.training.load_batch."


def describe_bad_rows(run: Run, batch: DeviceBatch) -> str | None:
    """Sentences that name the table rows in this batch that are not finite, if there are any."""
    embedding = run.feeder.embedding
    if embedding is None:
        return None
    rows = rows_not_finite(embedding, run.state.tables, batch.ids)
    if not rows:
        return None
    listed = ", ".join(f"id {row.id} of the table {row.table!r}" for row in rows)
    return (
        f"The batch reads weights that are not finite, in {listed}. Unless they were among the "
        "initial values, the table's optimizer made them from finite gradients. Check its "
        "learning rate, also at step 0, and its epsilon."
    )


def _peaks(tree: PyTree) -> dict[str, float]:
    """Each array's greatest magnitude by name, with infinity for a NaN."""

    def peak(x: Array) -> Array:
        return jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(x)).max(initial=0)

    peaks = jax.jit(lambda tree: jax.tree.map(peak, tree))(tree)
    return {name: float(to_host(x)) for name, x in by_name(peaks).items()}
