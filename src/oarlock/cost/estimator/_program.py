"""A graph as the compiler would leave it: kernels, in the order in which they run."""

import itertools

from oarlock._base.tpu import LANES
from oarlock.cost.estimator._copies import insert_copies
from oarlock.cost.estimator._fusion import fuse
from oarlock.cost.estimator._graph import Graph, Value
from oarlock.cost.estimator._scheduling import schedule_breadth_first, schedule_for_memory
from oarlock.cost.rules import bits

#: A TPU stores an array in tiles of `LANES` columns and up to this many rows.
_TILE_ROWS = 8


class Program:
    """The kernels of a graph on a platform, with the copies that updating in place needs.

    Attributes:
        graph: What it was made from.
        kernels: In the order in which they run.
        outputs: The stored array for each of the graph's outputs.
        in_donated_memory: The arrays that lie in the memory of a donated input.
        bodies: By the root node of each kernel, the programs of its loop body or its branches.
    """

    def __init__(self, graph: Graph, platform: str) -> None:
        self.graph = graph
        self._platform = platform
        copied = insert_copies(graph, fuse(graph, platform), platform)
        self.outputs = copied.outputs
        self.in_donated_memory = copied.in_donated_memory
        if platform == "cpu":
            self.kernels = schedule_breadth_first(copied.kernels)
        else:
            self.kernels = schedule_for_memory(
                copied.kernels, self.outputs, self.in_donated_memory, self.stored_bytes
            )
        self.bodies = {
            kernel.root: [Program(body, platform) for body in kernel.root.bodies]
            for kernel in self.kernels
        }

    def stored_bytes(self, value: Value) -> int:
        """The memory that an array takes on the platform, with its padding."""
        if self._platform != "tpu" or not value.size or len(value.shape) < 2:
            return value.bytes
        # The compiler tiles the two dimensions that waste least.
        padded_size = min(
            value.size // (rows * columns) * _tiled_size(rows, columns)
            for rows, columns in itertools.permutations(value.shape, 2)
        )
        return padded_size * bits(value.dtype) // 8


def _tiled_size(rows: int, columns: int) -> int:
    """The elements of a matrix that is padded to a TPU's whole tiles."""
    next_power_of_two = 1 << (rows - 1).bit_length()
    return _round_up(rows, min(_TILE_ROWS, next_power_of_two)) * _round_up(columns, LANES)


def _round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple
