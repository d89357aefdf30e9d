"""Topologies and device assignments, checked against those recorded from TensorFlow."""

import base64

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oarlock.parallel import DeviceAssignment, Topology
from tests.oracle import recorded

RECORD = recorded("device_assignment")
TOPOLOGIES = {spec["name"]: spec for spec in RECORD["topologies"]}


def topology_for(spec):
    if "mesh_shape" in spec:
        return Topology(spec["mesh_shape"], spec["device_coordinates"])
    return Topology.from_proto(base64.b64decode(spec["serialized_base64"]))


def full(*mesh_shape):
    return Topology(mesh_shape, [list(np.ndindex(*mesh_shape))])


@pytest.mark.parametrize("name", TOPOLOGIES)
def test_recorded_topologies(name):
    spec = TOPOLOGIES[name]
    data = base64.b64decode(spec["serialized_base64"])
    assert topology_for(spec).to_proto() == data
    topology = Topology.from_proto(data)
    assert list(topology.mesh_shape) == spec["mesh_shape"]
    assert topology.device_coordinates.tolist() == spec["device_coordinates"]
    assert topology.missing_devices.tolist() == spec["missing_devices"]


@pytest.mark.parametrize("spec", RECORD["refused_topologies"], ids=lambda spec: spec["why"])
def test_refused_topologies(spec):
    with pytest.raises(ValueError, match=r"mesh|coordinate"):
        topology_for(spec)


@pytest.mark.parametrize("case", RECORD["cases"])
def test_recorded_assignments(case):
    arguments = [case[name] for name in ("computation_shape", "computation_stride", "num_replicas")]
    arguments = (
        topology_for(TOPOLOGIES[case["topology"]]),
        *arguments,
        case["device_order_mode"].lower(),
    )
    if "error" in case["expected"]:
        with pytest.raises(ValueError, match=r"room for|Ring order|four positive|no stride"):
            DeviceAssignment.build(*arguments)
    else:
        actual, expected = DeviceAssignment.build(*arguments).core_assignment, case["expected"]
        assert actual.tolist() == expected["core_assignment"]
        places = np.apply_along_axis(arguments[0].locate, 2, actual)
        assert np.moveaxis(places, 2, 0).tolist() == [expected["task"], expected["device_ordinal"]]


@given(st.tuples(*[st.sampled_from([2, 4, 6])] * 2, st.sampled_from([1, 2, 4])))
def test_a_ring_takes_one_hop_at_a_time(sizes):
    assignment = DeviceAssignment.build(
        full(*sizes, 1), num_replicas=int(np.prod(sizes)), order="ring"
    )
    path = assignment.core_assignment[:, 0]
    assert (np.abs(path - np.roll(path, 1, 0)).sum(1) == 1).all()
    assert len(np.unique(path, axis=0)) == np.prod(sizes)


def test_finds_a_tasks_replicas():
    assignment = DeviceAssignment.build(topology_for(TOPOLOGIES["3x2x1x1"]), num_replicas=6)
    assert assignment.lookup_replicas(task=1, logical_core=0) == [1, 4]
    with pytest.raises(ValueError, match="on task 3"):
        assignment.lookup_replicas(task=3, logical_core=0)


def test_other_bytes_are_refused():
    with pytest.raises(ValueError, match="no serialized TopologyProto"):
        Topology.from_proto(b"\x0a\x7fshort")


@pytest.mark.backends("cpu_multi")
def test_gives_a_mesh_of_live_devices(backend):
    topology = Topology.from_devices(backend.devices[:4])
    assignment = DeviceAssignment.build(topology, [2, 1, 1, 1], [2, 1, 1, 1], num_replicas=2)
    mesh = assignment.mesh(("data", "model"), backend.devices[:4])
    assert (mesh.axis_names, mesh.device_ids.tolist()) == (("data", "model"), [[0, 2], [1, 3]])
    with pytest.raises(ValueError, match="1 hosts of 4 devices, but there are 1 of 2"):
        assignment.mesh(devices=backend.devices[:2])
