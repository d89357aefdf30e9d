"""Explains a step that was not finite, by replaying it under the tracer from the intact state."""

import tempfile
from typing import Any

import jax
import jax.numpy as jnp

from oarlock._base import remote
from oarlock._base.checks import describe_error, printable
from oarlock._base.trees import by_name
from oarlock.embedding import Embedding
from oarlock.runtime import heartbeat
from oarlock.runtime.messages import gather
from oarlock.runtime.placing import to_host
from oarlock.tracer import FirstBad, trace
from oarlock.training._diagnosis_batch import save_batch
from oarlock.training._feed import Fed
from oarlock.training._state import TrainState
from oarlock.training._steps import Steps


class Diagnosis:
    def __init__(
        self, steps: Steps, embedding: Embedding | None, folder: str | None, feed: str
    ) -> None:
        self._traced = trace(steps.checked, level=0)
        self._embedding, self._folder, self._is_share = embedding, folder, feed == "per_process"

    def replay(self, state: TrainState, fed: Fed) -> tuple[dict[str, Any], FirstBad | None]:
        checked, found = self._traced(
            state.params, state.tables, fed.values, fed.ids, fed.is_real, state.key, state.step
        )
        return checked, found.first_bad

    def explain(self, state: TrainState, fed: Fed, step: int) -> list[str]:
        """Lines for the error. All processes call this together."""
        saved = filter(None, gather(self._save(fed, step)))
        try:
            cause = self._cause(state, fed)
        except Exception as error:
            # Running out of memory here must not hide the step's own error.
            cause = f"It could not be replayed. {type(error).__name__}: {error}".splitlines()[0]
        heartbeat.advanced()
        return [cause, *saved]

    def _cause(self, state: TrainState, fed: Fed) -> str:
        checked, first_bad = self.replay(state, fed)
        if first_bad is None:
            peaks = _peaks({k: v for k, v in checked.items() if "gradients" in k})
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
        if first_bad.kind != "table" or self._embedding is None:
            return str(first_bad)
        # Tables share arrays, so the array's name does not say which one it is.
        peaks = _peaks(jax.jit(self._embedding.lookup)(state.tables, fed.ids))
        features = ", ".join(name for name, peak in peaks.items() if peak == jnp.inf)
        return f"{first_bad}\n  features that read such a row: {printable(features)}"

    def _save(self, fed: Fed, step: int) -> str | None:
        process = jax.process_index()
        if fed.source is None or (process and not self._is_share):
            return None
        own = f"-process-{process}" if self._is_share and jax.process_count() > 1 else ""
        try:
            folder = self._folder or tempfile.mkdtemp(prefix="oarlock-")
            path = remote.join(folder, f"bad-batch-{step}{own}.npz")
            with remote.uploading(path) as local:
                save_batch(local, fed.source)
        except OSError as error:
            return f"The batch could not be saved. {describe_error(error)}"
        return f"The batch is saved in {path}, for oarlock.training.load_batch."


def _peaks(tree: Any) -> dict[str, float]:
    """Each array's greatest magnitude, with inf for NaN."""

    def peak(x: jax.Array) -> jax.Array:
        return jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(x)).max(initial=0)

    peaks = jax.jit(lambda tree: jax.tree.map(peak, tree))(tree)
    return {name: float(to_host(x)) for name, x in by_name(peaks).items()}
