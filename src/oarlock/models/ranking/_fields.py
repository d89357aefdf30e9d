"""One member's fields for a batch, as one matrix with a row of data in each line.

The matrix is the largest array of a step, so it is left as it was looked up. Its scales, and the
choice of its columns, are applied to the far smaller weights that it is multiplied with.
"""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class FieldColumns:
    """Says what each column of the matrix is. A field has its vector, and then its linear weights.

    A *component* is one number of one vector. They are counted through all fields in turn.

    Attributes:
        dims: The width of each field's vector.
        outputs: The number of linear weights of each field.
        vector_scales: The factor on each field's vector.
        linear_scales: The factor on each field's linear weights.
    """

    dims: NDArray[np.int64]
    outputs: int
    vector_scales: NDArray[np.float32]
    linear_scales: NDArray[np.float32]

    @functools.cached_property
    def dim(self) -> int:
        """The width of the widest vector. A narrower one is 0 in the last dimensions."""
        return int(self.dims.max())

    @functools.cached_property
    def scales(self) -> NDArray[np.float32]:
        """For each component, the factor on its column."""
        return np.repeat(self.vector_scales, self.dims)

    def vector_sum(self) -> NDArray[np.float32]:
        """Returns the [dim, components] matrix that adds up the vectors."""
        return np.hstack([np.eye(self.dim, dim, dtype=np.float32) for dim in self.dims])

    def linear_sum(self) -> NDArray[np.float32]:
        """Returns the [outputs, columns] matrix that adds up the fields' linear weights."""
        ends = np.cumsum(self.dims + self.outputs)
        matrix = np.zeros((self.outputs, ends[-1]), np.float32)
        for output in range(self.outputs):
            matrix[output, ends - self.outputs + output] = self.linear_scales
        return matrix

    def spread(self, weights: Array) -> Array:
        """Turns weights of shape [n, components] into [n, columns], with 0 for the other ones."""
        runs = [pad_vectors(run, self.outputs) for run in self.by_field(weights, extra=0)]
        return jnp.concatenate([lax.collapse(run, 1) for run in runs], axis=1)

    def by_field(self, matrix: Array, extra: int) -> list[Array]:
        """Cuts a matrix into [n, fields, dim + extra] for each run of fields of one dim."""
        runs = []
        start = 0
        for dim, run in itertools.groupby(self.dims.tolist()):
            shape = len(list(run)), dim + extra
            stop = start + math.prod(shape)
            runs.append(matrix[:, start:stop].reshape(matrix.shape[0], *shape))
            start = stop
        return runs


class Fields(NamedTuple):
    """One member's fields for a batch.

    Attributes:
        matrix: Of shape [batch, columns].
        layout: What its columns are.
        squares: The sum of the squares of the scaled vectors, of shape [batch, dim].
    """

    matrix: Array
    layout: FieldColumns
    squares: Array

    def components(self) -> Array:
        """Returns all vectors side by side, of shape [batch, components]."""
        runs = [lax.collapse(run, 1) for run in self._unscaled_runs()]
        return jnp.concatenate(runs, axis=1) * self.layout.scales[None]

    def vectors(self) -> Array:
        """Returns the vectors, of shape [batch, fields, dim]."""
        layout = self.layout
        runs = [pad_vectors(run, layout.dim - run.shape[2]) for run in self._unscaled_runs()]
        return jnp.concatenate(runs, axis=1) * layout.vector_scales[None, :, None]

    def _unscaled_runs(self) -> list[Array]:
        outputs = self.layout.outputs
        return [run[:, :, :-outputs] for run in self.layout.by_field(self.matrix, outputs)]


def pad_vectors(run: Array, zeros: int) -> Array:
    """Appends zeros to the last of three axes."""
    return jnp.pad(run, ((0, 0), (0, 0), (0, zeros)))
