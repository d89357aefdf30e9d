"""Compiles a traced function, and times it on the local devices."""

import time
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from oarlock.cost.estimator._traced import Traced, pair_donations


class Runner:
    """A compiled function that can be run again and again, although it consumes its arguments.

    It works on copies of the donated ones. After each run, a result takes the place of the argument
    whose memory it got, as in a training loop.

    Args:
        traced: The function.
        arrays: A value for each of `traced.arrays`.
    """

    def __init__(self, traced: Traced, arrays: Sequence[jax.Array]) -> None:
        jitted = jax.jit(traced.function, donate_argnums=traced.donated)
        self._compiled = jitted.lower(*arrays).compile()
        self._donor_of_result = pair_donations(arrays, self._compiled.out_info, traced.donated)
        # No result replaces these, so each run gets a new copy of them.
        unreplaced = set(traced.donated) - set(self._donor_of_result.values())
        self._originals = {position: arrays[position] for position in unreplaced}
        self._arrays = list(arrays)
        for position in traced.donated:
            self._arrays[position] = jnp.copy(arrays[position])

    def seconds(self, runs: int) -> list[float]:
        """The time of each of `runs` runs, after one to warm up."""
        self._timed_run()
        return [self._timed_run() for _ in range(runs)]

    def peak_bytes(self) -> int:
        """The compiler's figure for one device: arguments, results and temporaries."""
        sizes = self._compiled.memory_analysis()
        assert sizes is not None
        new_result_bytes = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        return sizes.argument_size_in_bytes + new_result_bytes + sizes.temp_size_in_bytes

    def _timed_run(self) -> float:
        jax.block_until_ready(self._arrays)
        start = time.perf_counter()
        results = jax.block_until_ready(self._compiled(*self._arrays))
        seconds = time.perf_counter() - start

        shardings, _ = self._compiled.input_shardings
        for result, donor in self._donor_of_result.items():
            self._arrays[donor] = jax.device_put(results[result], shardings[donor])
        for position, original in self._originals.items():
            self._arrays[position] = jnp.copy(original)
        return seconds
