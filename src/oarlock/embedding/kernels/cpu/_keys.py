"""Calls the C++ kernels of the map from keys to rows, which are in `keys.h`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from oarlock.embedding.kernels.base import Storage
from oarlock.embedding.kernels.cpu import library
from oarlock.embedding.kernels.keys import EVENTS, Admissions, KeyMap, Slots


def find_keys(resident: Slots, fence: Array, directory: Array, batch: Array) -> Array:
    """Returns each key's row, or its table's shared row, or -1 if it is not of this device."""
    # Without the fence, XLA sees that a lookup and an update make the same call, and makes it once.
    call = jax.ffi.ffi_call("oarlock_find_keys", jax.ShapeDtypeStruct((len(batch),), jnp.int32))
    return call(directory, batch, *resident, lanes=np.int32(library.load().lanes))


def admit_keys(
    key_map: KeyMap, fence: Array, step: Array, directory: Array, batch: Array, found: Array
) -> Admissions:
    """Applies one step's sightings to the map, in place and after `fence`."""
    inputs = [directory, batch, found, step, fence]
    arrays, structure = jax.tree.flatten(key_map)
    shapes = [found.shape, found.shape, found.shape, (len(directory), len(EVENTS))]
    results = [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes]
    aliases = {len(inputs) + index: len(results) + index for index in range(len(arrays))}
    call = jax.ffi.ffi_call("oarlock_admit_keys", results + arrays, input_output_aliases=aliases)
    outputs = call(*inputs, *arrays, lanes=np.int32(library.load().lanes))
    return Admissions(
        jax.tree.unflatten(structure, outputs[len(results) :]), *outputs[: len(results)]
    )


def write_rows(storage: Storage, fence: Array, rows: Array, values: Storage) -> Storage:
    """Writes some rows of a stack's arrays, in place and after `fence`. A row of -1 is dropped."""
    arrays, structure = jax.tree.flatten(storage)
    aliases = {2 + index: index for index in range(len(arrays))}
    call = jax.ffi.ffi_call("oarlock_write_rows", arrays, input_output_aliases=aliases)
    return jax.tree.unflatten(structure, call(fence, rows, *arrays, *jax.tree.leaves(values)))
