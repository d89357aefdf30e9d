"""A pytest plugin that lets the programs of several tests share one MLIR context.

JAX makes a context for each program and loads every dialect into it. For the small programs of
these tests, that is almost a third of the time that lowering takes. The programs stay the same.
"""

import threading

import pytest
from jax._src.interpreters import mlir

#: A context keeps every constant that it has seen, so it is replaced after this many programs.
PROGRAMS_PER_CONTEXT = 100
new_context = mlir.make_ir_context


class ThreadContexts(threading.local):
    def __init__(self):
        self.context, self.programs = None, 0

    def next(self):
        if self.programs % PROGRAMS_PER_CONTEXT == 0:
            self.context = new_context()
        self.programs += 1
        return self.context


CONTEXTS = ThreadContexts()


@pytest.fixture(autouse=True)
def shared_mlir_context(monkeypatch):
    monkeypatch.setattr(mlir, "make_ir_context", CONTEXTS.next)
