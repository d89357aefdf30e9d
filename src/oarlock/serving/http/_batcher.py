"""Joins the requests that wait for the model into batches.

No request waits for others to come. A batch is whatever has arrived while the last one ran.
"""

import asyncio
import collections
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from oarlock.serving.http._limits import MAX_QUEUED_REQUESTS, Limits, Refusal, overloaded
from oarlock.serving.http._servable import Outputs, Query, Servable

#: Requests are joined up to this many rows. Beyond it, a row gets no cheaper.
_JOINED_ROWS = 512
#: Such a batch runs on the event loop if the last one took less than this. The way to another
#: thread and back would add up to a third to its time.
_QUICK_S = 0.02
#: Up to this many rows, most of a batch's time does not depend on its size.
_FEW_ROWS = 64


class _Waiting(NamedTuple):
    model: Servable
    query: Query
    result: asyncio.Future[Outputs | Exception]


class Batcher:
    """Runs one batch at a time. A long one runs on a thread, so that the server still answers.

    Args:
        limits: Has the size of the queue.
        on_batch: Is told the number of rows of each batch.

    Attributes:
        queued_rows: How many rows wait.
    """

    def __init__(self, limits: Limits, on_batch: Callable[[int], None]) -> None:
        self.queued_rows = 0
        self._limits = limits
        self._on_batch = on_batch
        self._queue: collections.deque[_Waiting] = collections.deque()
        self._thread = ThreadPoolExecutor(1, "oarlock-model")
        self._task: asyncio.Task[None] | None = None
        self._small_batch_s = 0.0

    def check_room(self) -> None:
        """Refuses a request if the queue is full. It is called before the work of parsing one."""
        if (
            self.queued_rows >= self._limits.max_queued_rows
            or len(self._queue) >= MAX_QUEUED_REQUESTS
        ):
            raise overloaded()

    async def predict(self, model: Servable, query: Query) -> Outputs:
        """Returns the outputs for one request's rows."""
        if not query.rows:
            return {name: np.empty((0, *x.shape), x.dtype) for name, x in model.outputs.items()}
        waiting = _Waiting(model, query, asyncio.get_running_loop().create_future())
        self._queue.append(waiting)
        self.queued_rows += query.rows
        if self._task is None:
            self._task = asyncio.create_task(self._work_off())
        result = await waiting.result
        if isinstance(result, Exception):
            raise result
        return result

    async def _work_off(self) -> None:
        while self._queue:
            await self._take_in_arrived()
            batch = self._next_batch()
            results = await self._run(batch[0].model, [waiting.query for waiting in batch])
            for waiting, result in zip(batch, results, strict=True):
                if not waiting.result.cancelled():
                    waiting.result.set_result(result)
        self._task = None

    async def _take_in_arrived(self) -> None:
        """Lets the requests that are at the sockets reach the queue, which takes two turns each."""
        rows = 0
        while rows < min(self.queued_rows, _FEW_ROWS):
            rows = self.queued_rows
            await asyncio.sleep(0)
            await asyncio.sleep(0)

    async def _run(self, model: Servable, queries: Sequence[Query]) -> list[Outputs | Exception]:
        # A model that takes no joined requests may have to compile for any of them.
        is_small = model.may_join and sum(query.rows for query in queries) <= _JOINED_ROWS
        start = time.perf_counter()
        if is_small and self._small_batch_s < _QUICK_S:
            results = _predict(model, queries)
        else:
            loop = asyncio.get_running_loop()
            results = await loop.run_in_executor(self._thread, _predict, model, queries)
        if is_small:
            self._small_batch_s = time.perf_counter() - start
        return results

    def _next_batch(self) -> list[_Waiting]:
        """A request stays with the version that it was checked against."""
        batch = [self._queue.popleft()]
        model, rows = batch[0].model, batch[0].query.rows
        while model.may_join and self._queue:
            following = self._queue[0]
            if following.model is not model or rows + following.query.rows > _JOINED_ROWS:
                break
            rows += following.query.rows
            batch.append(self._queue.popleft())
        self.queued_rows -= rows
        self._on_batch(rows)
        return batch


def _predict(model: Servable, queries: Sequence[Query]) -> list[Outputs | Exception]:
    """Returns each query's outputs or error. A batch that fails is halved to find the cause."""
    try:
        outputs = model.predict(queries)
    except Exception as error:
        if len(queries) == 1:
            return [
                Refusal(400, str(error)) if isinstance(error, ValueError | TypeError) else error
            ]
        half = len(queries) // 2
        return _predict(model, queries[:half]) + _predict(model, queries[half:])
    if len(queries) == 1:
        return [outputs]
    results: list[Outputs | Exception] = []
    start = 0
    for query in queries:
        results.append({name: x[start : start + query.rows] for name, x in outputs.items()})
        start += query.rows
    return results
