"""Work for a profile to find."""

import contextlib
import threading
import time

import jax
import numpy as np

STEP, ONES = jax.jit(lambda x: x @ x), np.ones((64, 64), np.float32)


@contextlib.contextmanager
def stepping():
    """Meanwhile a thread takes steps, each of which first waits 5 ms for its input."""
    done = threading.Event()

    def work():
        while not done.is_set():
            with jax.profiler.StepTraceAnnotation("train", step_num=1):
                with jax.profiler.TraceAnnotation("input wait"):
                    time.sleep(0.005)
                STEP(ONES).block_until_ready()

    STEP(ONES).block_until_ready()
    (thread := threading.Thread(target=work)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
