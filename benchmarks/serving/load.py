"""Sends prepared requests to a server on loopback, as cheaply as Python can."""

import asyncio
import collections
import itertools
import json
import time
from typing import NamedTuple

import httptools
import numpy as np
import uvloop

from tests.serving.http.servers import post_head


class Answer(NamedTuple):
    #: The position of the request's body in the list that was given.
    request: int
    sent_s: float
    latency_s: float
    #: It is 0 if the connection was lost.
    status: int
    body: bytes


class _Client(asyncio.Protocol):
    def __init__(self):
        self.parser = httptools.HttpResponseParser(self)
        self.done = None

    def connection_made(self, transport):
        self.transport = transport

    def send(self, number, request, sent_s, done):
        self.number, self.sent_s, self.done, self.body = number, sent_s, done, b""
        self.transport.write(request)

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_body(self, body):
        self.body += body

    def on_message_complete(self):
        self._finish(self.parser.get_status_code())

    def connection_lost(self, error):
        self._finish(0)

    def _finish(self, status):
        done, self.done = self.done, None
        if done is not None:
            latency_s = time.perf_counter() - self.sent_s
            done(self, Answer(self.number, self.sent_s, latency_s, status, self.body))


def _requests(path, bodies):
    texts = [json.dumps(body).encode() for body in bodies]
    return itertools.cycle(enumerate(post_head(path, len(x), "host: x") + x for x in texts))


async def _connect(port, count):
    loop = asyncio.get_running_loop()
    return [(await loop.create_connection(_Client, "127.0.0.1", port))[1] for _ in range(count)]


async def _finish(clients):
    while any(client.done for client in clients):
        await asyncio.sleep(0.001)
    for client in clients:
        client.transport.close()


def in_turn(port, path, bodies, clients, is_over):
    """Each client sends its next request when it has the last one's answer."""
    answers, requests = [], _requests(path, bodies)

    def send_next(client, answer=None):
        if answer is not None:
            answers.append(answer)
        if not is_over() and not client.transport.is_closing():
            client.send(*next(requests), time.perf_counter(), send_next)

    async def run():
        connected = await _connect(port, clients)
        for client in connected:
            send_next(client)
        while not is_over():
            await asyncio.sleep(0.05)
        await _finish(connected)

    uvloop.run(run())
    return answers


def at_rate(port, path, bodies, phases, connections=2000):
    """Sends on a schedule, whatever the answers. A phase is requests a second, and seconds.

    Latency counts from when a request was due, so a wait for a free connection is part of it.
    """
    answers, requests = [], _requests(path, bodies)
    gaps_s = np.concatenate([np.full(round(rate * s), 1 / rate) for rate, s in phases])

    async def run():
        connected = await _connect(port, connections)
        idle = collections.deque(connected)

        def done(client, answer):
            answers.append(answer)
            if answer.status:
                idle.append(client)

        for due_s in (time.perf_counter() + gaps_s.cumsum()).tolist():
            while time.perf_counter() < due_s or not idle:
                await asyncio.sleep(0.001)
            idle.pop().send(*next(requests), due_s, done)
        await _finish(connected)

    uvloop.run(run())
    return answers
