import socket

import pytest

from oarlock.runtime import joining
from oarlock.runtime.layout import Layout


def test_a_process_waits_for_the_coordinators_name(monkeypatch, capsys):
    resolve, attempts = socket.getaddrinfo, []

    def late(host, *arguments):
        attempts.append(host)
        if len(attempts) < 4:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return resolve("127.0.0.1", *arguments)

    monkeypatch.setattr(socket, "getaddrinfo", late)
    monkeypatch.setattr(joining.time, "sleep", lambda seconds: None)
    assert joining._address_towards("pod-0:7000") == "127.0.0.1"
    assert "Waiting up to 300 s for the name 'pod-0'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"SLURM_LOCALID": "1", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}, [2, 3]),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "2"}, [4, 5]),
        ({"SLURM_LOCALID": "1", "CUDA_VISIBLE_DEVICES": "2,3"}, [0, 1]),
        ({}, [0, 1]),
    ],
    ids=["slurm", "open mpi", "bound to its task", "a pod of its own"],
)
def test_each_task_of_a_node_takes_its_own_gpus(monkeypatch, environment, expected):
    for name in "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK", "CUDA_VISIBLE_DEVICES":
        monkeypatch.delenv(name, raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    (process,) = Layout(devices=2, detect_cluster=True).local_processes()
    assert process["local_device_ids"] == expected
