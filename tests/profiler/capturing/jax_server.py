"""Captures from JAX's own server, which listens on every interface: run it with no network."""

import socket
import sys
import threading

import jax
import numpy as np

import oarlock as ol
from oarlock.profiler.capturing.client import monitor

assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en"))] == []
step, done = jax.jit(lambda x: x @ x), threading.Event()


def work():
    while not done.wait(0.002):
        step(np.ones((64, 64), np.float32)).block_until_ready()


step(np.ones((64, 64), np.float32))
jax.profiler.start_server(9012)
(thread := threading.Thread(target=work)).start()
try:
    ol.profiler.capture("127.0.0.1:9012", f"{sys.argv[1]}/capture", duration_s=0.2)
    ol.profiler.start_continuous("127.0.0.1:9012")
    step(np.ones((64, 64), np.float32)).block_until_ready()
    ol.profiler.snapshot("127.0.0.1:9012", f"{sys.argv[1]}/snapshot")
    ol.profiler.stop_continuous("127.0.0.1:9012")
    print(*monitor(["127.0.0.1:9012"], 0.2, 1))
finally:
    done.set()
    thread.join()
    jax.profiler.stop_server()
