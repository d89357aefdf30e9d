"""Names for the kinds of value that Python's types cannot describe exactly."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

#: Any nest of containers that JAX can flatten. A docstring says what its leaves are.
PyTree: TypeAlias = Any
#: A NumPy array whose element type depends on the data.
HostArray: TypeAlias = NDArray[Any]
#: What `json.loads` gives and `json.dumps` takes.
Json: TypeAlias = Any
JsonObject: TypeAlias = dict[str, Json]
#: The keys that lead from the root of a pytree to a leaf.
KeyPath: TypeAlias = tuple[object, ...]
