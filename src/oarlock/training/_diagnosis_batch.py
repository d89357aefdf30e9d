"""The file in which a failed step leaves its batch: NumPy's .npz, with nothing pickled."""

import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from oarlock._base import remote
from oarlock._base.checks import check_format_version
from oarlock._base.files import replacing
from oarlock._base.trees import name_of
from oarlock.embedding import Bags

FORMAT_VERSION = 1
_SEQUENCES = {"list": list, "tuple": tuple}


def save_batch(path: Path, batch: Any) -> None:
    arrays: dict[str, Any] = {}

    def put(node: Any) -> Any:
        if node is None:
            return None
        if isinstance(node, np.ndarray):
            # NumPy's format has no name for a type such as bfloat16.
            is_plain = node.dtype.isbuiltin == 1
            arrays[key := f"array{len(arrays)}"] = (
                node if is_plain else node.view(f"V{node.itemsize}")
            )
            return {"array": [key, node.dtype.name]}
        if isinstance(node, Bags):
            return {"bags": list(map(put, (node.values, node.lengths, node.weights)))}
        if type(node) in _SEQUENCES.values():
            return {type(node).__name__: list(map(put, node))}
        return {"dict": [[key, put(child)] for key, child in _children(node)]}

    header = json.dumps({"format_version": FORMAT_VERSION, "batch": put(batch)})
    with replacing(path) as partial, partial.open("wb") as file:
        np.savez(file, allow_pickle=False, header=header, **arrays)


def load_batch(path: str | os.PathLike[str]) -> Any:
    """The batch that a step which was not finite has saved.

    A node of a class of your own comes back as a dict of its fields.
    """

    def get(node: Any) -> Any:
        if node is None:
            return None
        ((kind, content),) = node.items()
        if kind == "array":
            return arrays[content[0]].view(jnp.dtype(content[1]))
        if kind == "dict":
            return {key: get(child) for key, child in content}
        return Bags(*map(get, content)) if kind == "bags" else _SEQUENCES[kind](map(get, content))

    try:
        with remote.fetched(path) as local, local.open("rb") as file:
            arrays = dict(np.lib.npyio.NpzFile(file))
        header = json.loads(str(arrays["header"]))
    except (KeyError, ValueError, zipfile.BadZipFile):
        raise ValueError(
            f"{path} is not a batch that a trainer has saved, or is damaged."
        ) from None
    check_format_version(path, header.get("format_version"), FORMAT_VERSION)
    return get(header["batch"])


def _children(node: Any) -> list[tuple[str | int, Any]]:
    if isinstance(node, Mapping):
        return [(k if isinstance(k, str | int) else str(k), child) for k, child in node.items()]
    children = jax.tree.leaves_with_path(node, lambda child: child is not node)
    return [(name_of(path), child) for path, child in children]
