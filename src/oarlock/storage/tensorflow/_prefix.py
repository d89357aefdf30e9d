"""Finds a checkpoint's prefix, the start that its files' names share, from what a user names."""

import os
import re

from google.protobuf import text_format

from oarlock._base import protos, remote
from oarlock._base.checks import suggest

INDEX = ".index"
_State = protos.messages({"State": "model_checkpoint_path 1 string"}).State


def prefix_of(path: remote.Location) -> str:
    """The prefix, given itself, one of its files, its folder, or a SavedModel."""
    path = os.fspath(path)
    prefix = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", path)
    for candidate in path, prefix, str(remote.join(path, "variables", "variables")):
        if remote.exists(candidate + INDEX):
            return candidate
    folder, name = os.path.split(path)
    if name in ("checkpoint", "saved_model.pb") and not remote.names(path):
        return prefix_of(folder or ".")
    if path.endswith((".keras", ".h5")):
        raise ValueError(
            f"{path} is in Keras's own format. Save the model with tf.train.Checkpoint, or give "
            "WarmStart a dict of its arrays."
        )
    names = remote.names(path)
    found = sorted(name.removesuffix(INDEX) for name in names if name.endswith(INDEX))
    if not found:
        raise ValueError(
            f"There is no TensorFlow checkpoint at {path}. Name its {INDEX} file, its folder, or "
            "a SavedModel. The single files from before TensorFlow 0.12 are not read."
        )
    if "checkpoint" in names:
        chosen = _latest(remote.join(path, "checkpoint"))
    else:
        chosen = found[0] if len(found) == 1 else None
    if chosen not in found:
        cause = f"lacks its latest checkpoint, {chosen!r}" if chosen else "does not name its latest"
        raise ValueError(f"{path} {cause}. Add one's name to the path. {suggest('', found)}")
    return str(remote.join(path, chosen))


def _latest(file: remote.Location) -> str | None:
    """The name of the latest checkpoint, as a folder's file "checkpoint" gives it."""
    try:
        state = text_format.Parse(remote.read(file), _State(), allow_unknown_field=True)
    except (text_format.ParseError, UnicodeDecodeError):
        return None
    # Its path is often one on the machine that trained.
    return re.split(r"[/\\]", state.model_checkpoint_path)[-1]
