"""One process's host arrays, as an Orbax checkpoint of its own.

Orbax's usual save of sharded arrays holds on to the device buffers while it writes, so that on a
CPU the next step has to copy every table.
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

from oarlock.runtime import heartbeat
from oarlock.storage.checkpoints._disk import sync, write_durably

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
            }
            async with turns:
                await tensorstore.open(spec, create=True, dtype=value.dtype, shape=value.shape)
                # The one chunk of an uncompressed array is just its bytes.
                chunk = Path(info.path) / ".".join("0" * max(value.ndim, 1))
                await asyncio.to_thread(write_durably, chunk, value)
            heartbeat.busy()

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
    # Orbax leaves its own small files to the system, and a power cut would lose them.
    for path in filter(Path.is_file, folder.iterdir()):
        sync(path)
    sync(folder)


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
