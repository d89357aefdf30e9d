"""`oarlock devices`, which shows what JAX has found to run on."""

import dataclasses
import json

import typer

import oarlock
from oarlock.cli._common import Json
from oarlock.cli._flags import Command

app = typer.Typer()


@app.command("devices", cls=Command)
def _devices(as_json: Json = False) -> None:
    """List the devices, and the table kernels that they use."""
    import jax

    from oarlock.embedding.kernels import describe
    from oarlock.parallel import System

    devices = jax.devices()
    system = System.from_devices()
    kernels, reason = describe(devices[0].platform)
    if as_json:
        report = {
            "jax": jax.__version__,
            "devices": [
                {"id": d.id, "platform": d.platform, "kind": d.device_kind} for d in devices
            ],
            "kernels": kernels,
            "reason": reason,
            "system": dataclasses.asdict(system),
        }
        print(json.dumps(report))
        return
    print(f"oarlock {oarlock.__version__}, jax {jax.__version__}")
    for device in devices:
        print(f"device {device.platform}:{device.id} ({device.device_kind})")
    memory = "the host's"
    if system.memory_bytes is not None:
        memory = f"{system.memory_bytes / 2**30:.1f} GiB"
    print(f"hosts: {system.num_hosts}, devices per host: {system.num_cores_per_host}")
    print(f"memory per device: {memory}; embedding hardware: {system.embedding_feature}")
    print(f"table kernels: {kernels} ({reason})")
