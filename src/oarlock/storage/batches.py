"""One batch as bytes, for a failed step's file or for another process.

The format is NumPy's .npz. Its entry "header" is JSON that describes the batch's structure and
names the other entries. Nothing is pickled, so reading runs no code.
"""

import io
import json
import os
import zipfile
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from oarlock._base import remote
from oarlock._base.bags import Bags
from oarlock._base.checks import check_format_version
from oarlock._base.keys import FINGERPRINT
from oarlock._base.trees import name_of
from oarlock._base.types import HostArray, Json, PyTree

FORMAT_VERSION = 1


def load_batch(path: str | os.PathLike[str]) -> PyTree:
    """Read the batch that a trainer saved when its step was not finite.

    Args:
        path: The file that the trainer's error names. It may be in an object store.

    Returns:
        The batch as NumPy arrays, for `Trainer.diagnose`. A node of a class of your own comes
        back as a dict of its fields.

    Raises:
        ValueError: The file is no saved batch, is damaged, or is from a newer Oarlock.
    """
    return decode_batch(remote.read(path), path)


def encode_batch(batch: PyTree, *, exactly: bool = False) -> bytes:
    """The bytes of a batch of NumPy arrays and Bags.

    Args:
        batch: Any pytree. A container other than a dict, a list or a tuple is stored as a dict.
        exactly: Raise a TypeError for such a container, as it would not come back as it is.
    """
    arrays: dict[str, HostArray] = {}

    def describe(node: PyTree) -> Json:
        if node is None:
            return None
        if isinstance(node, np.ndarray):
            key = f"array{len(arrays)}"
            if node.dtype == FINGERPRINT:
                arrays[key] = node
                return {"fingerprints": key}
            # NumPy's format has no name for a type such as bfloat16.
            arrays[key] = node if node.dtype.isbuiltin == 1 else node.view(f"V{node.itemsize}")
            return {"array": [key, node.dtype.name]}
        if isinstance(node, Bags):
            return {"bags": [describe(part) for part in (node.values, node.lengths, node.weights)]}
        if type(node) in (list, tuple):
            return {type(node).__name__: [describe(child) for child in node]}
        children = _children(node)
        if exactly and (type(node) is not dict or children.keys() != node.keys()):
            raise TypeError(
                "A batch that goes to another process must be made of plain dicts, tuples and "
                "lists."
            )
        return {"dict": [[key, describe(child)] for key, child in children.items()]}

    header = json.dumps({"format_version": FORMAT_VERSION, "batch": describe(batch)})
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, header=header, **arrays)
    return file.getvalue()


def decode_batch(data: bytes, source: object) -> PyTree:
    """The reverse of `encode_batch`. An error calls the data `source`."""
    try:
        arrays = dict(np.lib.npyio.NpzFile(io.BytesIO(data)))
        header = json.loads(str(arrays["header"]))
    except (KeyError, ValueError, zipfile.BadZipFile):
        raise ValueError(
            f"{source} is not a batch that a trainer has saved, or is damaged."
        ) from None
    check_format_version(source, header.get("format_version"), FORMAT_VERSION)

    def build(description: Json) -> PyTree:
        if description is None:
            return None
        ((kind, contents),) = description.items()
        if kind == "array":
            key, dtype = contents
            return arrays[key].view(jnp.dtype(dtype))
        if kind == "fingerprints":
            return arrays[contents]
        if kind == "dict":
            return {key: build(child) for key, child in contents}
        children = [build(child) for child in contents]
        if kind == "bags":
            return Bags(*children)
        return tuple(children) if kind == "tuple" else children

    return build(header["batch"])


def _children(node: PyTree) -> dict[str | int, PyTree]:
    """A container's children, under keys that JSON can hold."""
    if isinstance(node, Mapping):
        return {key if isinstance(key, str | int) else str(key): node[key] for key in node}
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return {name_of(path): child for path, child in children}
