from ._config import default_device, first_device, without_source_locations
from ._distributed import bind_cpu_collectives, coordination_client, coordinator_address
from ._initializers import is_elementwise, resized
from ._profiling import profiler_session
from ._tracing import current_trace, is_traced, used_arguments

__all__ = [
    "bind_cpu_collectives",
    "coordination_client",
    "coordinator_address",
    "current_trace",
    "default_device",
    "first_device",
    "is_elementwise",
    "is_traced",
    "profiler_session",
    "resized",
    "used_arguments",
    "without_source_locations",
]
