"""Two hosts on one machine: network namespaces, with a cable between them and nothing else."""

import contextlib
import os
import shutil
import subprocess

ADDRESSES = "10.77.0.1", "10.77.0.2"


def are_possible():
    if not (shutil.which("ip") and shutil.which("unshare")):
        return False
    return subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode == 0


@contextlib.contextmanager
def two_hosts():
    """For each, the words to put before a command."""
    names = [f"oarlock-{os.getpid()}-{rank}" for rank in range(2)]

    def ip(words):
        subprocess.run(["ip", *words.split()], check=True)

    with contextlib.ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield [["ip", "netns", "exec", name] for name in names]
