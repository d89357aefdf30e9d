"""Records the traced tensors on the devices, and reads those records on the host.

What is recorded depends on the mode: the partial aggregates of some statistics, the edges of the
tensor, or all of it. In the records, the traced tensors are numbered in program order.
"""

import math
from collections.abc import Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from oarlock._base.types import HostArray, PyTree
from oarlock.tracer._analysis import Analysis
from oarlock.tracer._graph import Value
from oarlock.tracer._options import Options
from oarlock.tracer._records import Record, Records
from oarlock.tracer._statistics import Aggregates, finalize, measure, merge_first_axis
from oarlock.tracer._tensors import Tensor
from oarlock.tracer._trace import Statistics

#: For each traced tensor, into how many shards the compiler splits each of its axes.
ShardGrids: TypeAlias = tuple[tuple[int, ...], ...]

#: How many elements "part-tensor" keeps from each end of each axis.
_EDGE_ITEMS = 3
#: The results of these hold each element of their operand, and each equally often.
_REARRANGEMENTS = (
    "broadcast_in_dim",
    "copy",
    "name",
    "reshape",
    "squeeze",
    "stop_gradient",
    "transpose",
)


class Recorder:
    """Writes and reads the records of one program.

    Args:
        analysis: The program's graph and its analyses.
        tensors: Its tensors, of which those with `is_traced` are recorded.
        options: The mode, and whether statistics are wanted by shard.
    """

    def __init__(
        self, analysis: Analysis, tensors: Mapping[Value, Tensor], options: Options
    ) -> None:
        self._analysis = analysis
        self._options = options
        self._statistics = options.recorded_statistics
        self._values = [value for value, tensor in tensors.items() if tensor.is_traced]
        self._numbers = {value: number for number, value in enumerate(self._values)}
        self._names = [tensors[value].name for value in self._values]
        self._sizes = np.array([value.aval.size for value in self._values], np.int64)

    # These run while the program is staged out.

    def record(
        self, grids: ShardGrids | None, value: Value, array: Array, records: Records
    ) -> None:
        """Adds what the mode asks for to `records`, if the value is traced.

        With `grids`, each of the compiler's shards is measured separately.
        """
        number = self._numbers.get(value)
        if number is None:
            return
        if not self._statistics:
            is_partial = self._options.mode == "part-tensor"
            self.keep(value, _edges(array) if is_partial else array, records)
            return
        aggregates = None if grids else self._aggregates_from_operand(value, records)
        if aggregates is None:
            measured = self._measure(array, grids[number] if grids else ())
            # The new last axis is the one along which several tensors' aggregates are packed.
            aggregates = jax.tree.map(lambda x: x[..., None], measured)
        records.aggregates[(number,)] = aggregates

    def keep(self, value: Value, array: Array, records: Records) -> None:
        """Adds the array itself to `records`, if the value is traced."""
        if value in self._numbers:
            records.elements[self._numbers[value]] = Record(np.True_, array)

    def _aggregates_from_operand(self, value: Value, records: Records) -> Aggregates | None:
        """Reuses the aggregates of a tensor that this one rearranges, so XLA need never make it."""
        op = value.producer
        if op is None or op.primitive not in _REARRANGEMENTS:
            return None
        operand = op.inputs[0]
        if operand not in self._numbers:
            return None
        aggregates = records.aggregates.get((self._numbers[operand],))
        if aggregates is None:
            return None
        # Of all aggregates, only the sum of squares changes when a broadcast repeats elements.
        copies = value.aval.size / operand.aval.size
        return {name: x * copies if name == "squares" else x for name, x in aggregates.items()}

    def _measure(self, array: Array, grid: tuple[int, ...]) -> Aggregates:
        """Measures each block of the grid. The result has an axis for each axis that is split."""
        if math.prod(grid) == 1:
            return measure(array, self._statistics)
        # An axis that is split becomes two: one over the shards, and one within a shard.
        sharding = jax.typeof(array).sharding
        shape: list[int] = []
        spec: list[object] = []
        axes_within_shard = []
        for size, num_shards, mesh_axis in zip(array.shape, grid, sharding.spec, strict=True):
            if num_shards > 1:
                shape += [num_shards, size // num_shards]
                spec += [mesh_axis, None]
            else:
                shape.append(size)
                spec.append(mesh_axis)
            axes_within_shard.append(len(shape) - 1)
        out_sharding = sharding.update(spec=jax.P(*spec)) if sharding.mesh.explicit_axes else None
        blocks = jnp.reshape(array, shape, out_sharding=out_sharding)
        return measure(blocks, self._statistics, axes_within_shard)

    # These run on the host.

    def shard_grids(self, shapes: PyTree, shardings: PyTree) -> ShardGrids:
        """Returns how the compiler splits each tensor. Those in a shard_map get an empty grid.

        Args:
            shapes: The shapes of the `Records` of a program that has called `keep` for every value.
            shardings: The shardings that the compiler has given to those records.
        """
        grids: list[tuple[int, ...]] = []
        for number, value in enumerate(self._values):
            if number not in shapes.elements or value.mesh_axes():
                grids.append(())
                continue
            shape = shapes.elements[number].content.shape
            shard_shape = shardings.elements[number].content.shard_shape(shape)
            grid = np.array(shape, int) // shard_shape
            num_scan_axes = len(shape) - value.aval.ndim
            grids.append(tuple(grid[num_scan_axes:].tolist()))
        return tuple(grids)

    def read_statistics(self, records: Records) -> dict[str, Statistics]:
        """Returns the statistics of each tensor that ran, by name, in program order."""
        found: dict[int, Statistics] = {}
        for numbers, aggregates in records.aggregates.items():
            is_sharded = aggregates["parts"].ndim > 1
            if is_sharded or self._options.per_shard:
                found |= self._read_by_shard(numbers, aggregates)
            else:
                found |= self._read_unsharded(numbers, aggregates)
        return {self._names[number]: found[number] for number in sorted(found)}

    def read_elements(self, records: Records) -> dict[str, HostArray]:
        """Returns the elements of each tensor that ran, with zeros where a part of it did not."""
        found = {}
        for number, (is_present, array) in sorted(records.elements.items()):
            if is_present.any():
                mask = np.expand_dims(is_present, tuple(range(is_present.ndim, array.ndim)))
                found[self._names[number]] = np.where(mask, array, np.zeros_like(array))
        return found

    def _read_unsharded(
        self, numbers: tuple[int, ...], aggregates: Aggregates
    ) -> dict[int, Statistics]:
        """Finalizes a whole group at once, since a program may have thousands of tensors."""
        columns = finalize(aggregates, self._statistics, self._sizes[list(numbers)])
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        return {
            number: dict(zip(self._statistics, row, strict=True))
            for number, parts, row in zip(numbers, aggregates["parts"], rows, strict=True)
            if parts
        }

    def _read_by_shard(
        self, numbers: tuple[int, ...], aggregates: Aggregates
    ) -> dict[int, Statistics]:
        """Finalizes a group whose aggregates have leading axes of shards."""
        found: dict[int, Statistics] = {}
        has_run = aggregates["parts"].reshape(-1, len(numbers)).any(0)
        for column in np.flatnonzero(has_run):
            number = numbers[column]
            value = self._values[number]
            size = self._sizes[number]
            by_shard = {name: x[..., column].ravel() for name, x in aggregates.items()}
            if self._options.per_shard:
                # In a shard_map, a value's size is already that of one shard.
                shard_size = size if value.mesh_axes() else size // len(by_shard["parts"])
                found[number] = finalize(by_shard, self._statistics, shard_size)
            else:
                distinct = {name: self._without_replicas(value, x) for name, x in by_shard.items()}
                merged = finalize(merge_first_axis(distinct), self._statistics, size)
                found[number] = {name: x.item() for name, x in merged.items()}
        return found

    def _without_replicas(self, value: Value, by_shard: HostArray) -> HostArray:
        """Keeps only the first shard along each mesh axis on which the value is replicated."""
        axes = value.mesh_axes()
        kept = tuple(slice(None) if self._analysis.varies(value, axis) else 0 for axis in axes)
        return by_shard.reshape(*axes.values())[kept].ravel()


def _edges(array: Array) -> Array:
    """Returns an array without the middle of its long axes, as NumPy prints a large one."""
    sharding = jax.typeof(array).sharding
    if sharding.mesh.explicit_axes:
        array = jax.reshard(array, sharding.update(spec=jax.P()))
    for axis, size in enumerate(jnp.shape(array)):
        if size > 2 * _EDGE_ITEMS:
            first, _, last = jnp.split(array, [_EDGE_ITEMS, size - _EDGE_ITEMS], axis)
            array = jnp.concatenate([first, last], axis)
    return array
