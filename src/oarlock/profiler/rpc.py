"""The old path of `capturing.rpc`. Delete it once the trainer's hook imports that."""

from oarlock.profiler.capturing.rpc import Server, parse_address

__all__ = ["Server", "split"]


def split(address: str | int, least_port: int) -> tuple[str, int]:
    return parse_address(address, to_listen=least_port == 0)
