"""Servers and stand-ins. All traffic is between this process's own loopback ports."""

import contextlib
import gc
import weakref

import pytest

import oarlock as ol
from oarlock.profiler.capturing import protocol, rpc
from oarlock.profiler.capturing.protocol import messages
from tests.profiler.jobs import stepping


@pytest.fixture(scope="module")
def server():
    # A user need not keep it.
    kept = weakref.ref(ol.profiler.start_server(0))
    gc.collect()
    with kept() as server:
        yield server


@pytest.fixture
def job(server):
    """The address of this process, while a thread takes steps."""
    with stepping():
        yield server.address


@pytest.fixture
def worker():
    """Makes stand-ins for other jobs, as a process takes one profile at a time."""
    with contextlib.ExitStack() as stack:

        def make(profile, terminate=lambda request: None):
            methods = {
                "Profile": lambda request, context: messages.ProfileResponse(**profile(context)),
                "Terminate": lambda request, _: terminate(request) or messages.TerminateResponse(),
            }
            return stack.enter_context(rpc.Server(0, protocol.PROFILER_SERVICE, methods)).address

        yield make


@pytest.fixture
def xprof(monkeypatch):
    monkeypatch.setenv("no_grpc_proxy", "127.0.0.1")
    return pytest.importorskip("xprof.convert._pywrap_profiler_plugin")
