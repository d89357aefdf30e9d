"""One process's host arrays, as an Orbax checkpoint of its own.

Orbax's usual save of sharded arrays needs over twice their memory, and holds on to the device
buffers, so that the next step has to copy every table.
"""

import asyncio
import functools
from collections.abc import Awaitable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from etils import epath
from numpy.typing import NDArray

from oarlock.parallel import _link

_WRITES_AT_ONCE = 4


class _LocalArrays(ocp.type_handlers.NumpyHandler):  # type: ignore[misc]
    """Orbax's own handler copies each array first, and writes only in process 0."""

    async def serialize(
        self, values: Sequence[NDArray[Any]], infos: Sequence[Any], args: Any = None
    ) -> list[Any]:
        turns = asyncio.Semaphore(_WRITES_AT_ONCE)

        async def write(value: NDArray[Any], info: Any) -> None:
            spec = {
                "driver": "zarr",
                "kvstore": {"driver": "file", "path": str(info.path)},
                "metadata": {"compressor": None, "chunks": value.shape},
                "store_data_equal_to_fill_value": True,
            }
            async with turns:
                store = await tensorstore.open(
                    spec, create=True, dtype=value.dtype, shape=value.shape
                )
                await store.write(value, can_reference_source_data_indefinitely=True)
            _link.busy()

        await _all(map(write, values, infos))
        return []

    async def deserialize(self, infos: Sequence[Any], args: Any = None) -> list[Any]:
        read = super().deserialize
        return [values[0] for values in await _all(read([info]) for info in infos)]


async def _all(tasks: Iterable[Awaitable[Any]]) -> list[Any]:
    """After a failure the others still finish, or they would outlive their event loop."""
    results = await asyncio.gather(*tasks, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


def save(folder: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    folder.mkdir(parents=True)
    _handler().save(epath.Path(folder.absolute()), args=ocp.args.PyTreeSave(dict(arrays)))


def load(folder: Path, keys: Collection[str]) -> dict[str, NDArray[Any]]:
    as_numpy = dict.fromkeys(keys, ocp.RestoreArgs(restore_type=np.ndarray))
    args = ocp.args.PyTreeRestore(dict.fromkeys(keys, 0), as_numpy, partial_restore=True)
    return _handler().restore(epath.Path(folder.absolute()), args=args)


@functools.cache
def _handler() -> Any:
    own, handlers = jax.process_index(), ocp.type_handlers
    return ocp.PyTreeCheckpointHandler(
        use_ocdbt=False,
        multiprocessing_options=ocp.options.MultiprocessingOptions(own, {own}),
        type_handler_registry=handlers.create_type_handler_registry(
            (np.ndarray, _LocalArrays()),
            # Unused, but Orbax warns without one.
            (jax.Array, handlers.get_type_handler(jax.Array)),
        ),
    )
