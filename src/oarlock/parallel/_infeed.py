"""Moves batches to the devices ahead of the steps that use them."""

import collections
import math
import threading
from collections.abc import Iterable
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from oarlock._base.checks import check_divides, check_integer
from oarlock._compat import default_device
from oarlock.runtime.messages import Channel
from oarlock.runtime.placing import from_local


class Infeed:
    """An iterator over `batches`, which a thread reads and places up to `prefetch` ahead.

    An error in that thread is raised once, with its traceback, after the batches before it.
    Use it in a `with` block, or `close` it.

    Args:
        batches: Pytrees of arrays. With several processes, each gives its own share. Arrays that
            are on several devices already, such as prepared ids, stay where they are.
        mesh: None for the default device.
        specs: A `PartitionSpec`, or a pytree of them that is a prefix of a batch. The default
            splits the first axis between replicas; `P("replica", "core")` also splits the second
            between each replica's cores, and `P()` gives every device the whole.
    """

    def __init__(
        self, batches: Iterable[Any], mesh: Mesh | None = None, specs: Any = None, prefetch: int = 2
    ) -> None:
        if mesh is None and specs is not None:
            raise ValueError("specs name the axes of a mesh. Pass one.")
        self._mesh = mesh
        self._specs = P(mesh.axis_names[0]) if mesh is not None and specs is None else specs
        self._prefetch = check_integer("prefetch", prefetch, 1)
        self._ready: collections.deque[Any] = collections.deque()
        self._changed = threading.Condition()
        self._error: BaseException | None = None
        self._ended = self._closed = False
        self._thread = threading.Thread(
            target=self._fill,
            args=(iter(batches), Channel("infeed"), default_device()),
            name="oarlock-infeed",
            daemon=True,
        )
        self._thread.start()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._ended or self._closed)
            self._changed.notify_all()
            if self._ready:
                return self._ready.popleft()
            error, self._error = self._error, None
        raise StopIteration if error is None or self._closed else error

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._ready.clear()
            self._changed.notify_all()
        # A source that never returns must not hold the caller up.
        self._thread.join(timeout=2)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _has_next(self) -> bool:
        """Whether a batch is still to come, or an error in its place."""
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._ended)
            return bool(self._ready or self._error)

    def _look_ahead(self, prefetch: int) -> None:
        with self._changed:
            self._prefetch = prefetch
            self._changed.notify_all()

    def _put_back(self, batches: list[Any]) -> None:
        with self._changed:
            self._ready.extendleft(reversed(batches))

    def _fill(self, batches: Iterable[Any], channel: Channel, device: Any) -> None:
        try:
            with channel.used(), jax.default_device(device):
                for batch in batches:
                    placed = self._place(batch)
                    with self._changed:
                        self._ready.extend([] if self._closed else [placed])
                        self._changed.notify_all()
                        self._changed.wait_for(lambda: len(self._ready) < self._prefetch)
                        if self._closed:
                            return
        except BaseException as error:
            self._error = error
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify_all()

    def _place(self, batch: Any) -> Any:
        mesh = self._mesh
        if mesh is None:
            return jax.device_put(batch)

        def place(path: Any, leaf: Any, spec: P) -> Any:
            if isinstance(leaf, jax.Array) and len(leaf.sharding.device_set) > 1:
                return leaf
            where, shape = f"The batch{jax.tree_util.keystr(path)}", np.shape(leaf)
            sharding = NamedSharding(mesh, spec)
            if len(spec) > len(shape):
                raise ValueError(f"{where} has shape {shape}, too few axes for {spec}.")
            for axis, names in enumerate(spec):
                names = (names,) if isinstance(names, str) else names or ()
                parts = math.prod(mesh.local_mesh.shape[name] for name in names)
                check_divides(f"{where}: axis {axis}", shape[axis], parts, ", or pad it")
            return from_local(leaf, sharding)

        return jax.tree.map_with_path(place, batch, jax.tree.broadcast(self._specs, batch))
