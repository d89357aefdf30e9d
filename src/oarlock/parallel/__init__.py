"""Where devices sit, and which of them each replica of a computation gets."""

from oarlock.parallel._assignment import DeviceAssignment
from oarlock.parallel._topology import Topology

__all__ = ["DeviceAssignment", "Topology"]
