"""Raw calls of the services, and a reply for a stand-in to send."""

from oarlock.profiler.capturing import protocol, rpc
from tests.profiler.traces import on_tpu, op, xspace


def reply(name="dot.1"):
    return {"xspace": xspace(on_tpu(op(name, 0, 5)))}


def call(address, service, method, **fields):
    request, response = protocol.signature_of(method)
    with rpc.connect(address) as channel:
        data = channel.unary_unary(f"/{service}/{method}")(
            request(**fields).SerializeToString(), 30
        )
    return response.FromString(data)
