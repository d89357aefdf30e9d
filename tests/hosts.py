"""Two hosts on one machine: network namespaces, with a cable between them and nothing else."""

import contextlib
import os
import shutil
import subprocess

import pytest

ADDRESSES = "10.77.0.1", "10.77.0.2"


def obstacle(*unshare_flags):
    """Says why this machine cannot make a network namespace, or returns None if it can."""
    if not (shutil.which("ip") and shutil.which("unshare")):
        return "needs iproute2 and util-linux"
    if subprocess.run(["unshare", *unshare_flags, "--net", "true"], capture_output=True).returncode:
        return f"{'root' if os.geteuid() == 0 else 'this user'} may not make a namespace"
    return None


def skip_unless_possible(*unshare_flags):
    if reason := obstacle(*unshare_flags):
        pytest.skip(reason)


@contextlib.contextmanager
def two_hosts():
    """For each, the words to put before a command."""
    skip_unless_possible()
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
