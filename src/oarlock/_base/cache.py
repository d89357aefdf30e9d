"""What is kept between runs, only to save time."""

import contextlib
import os
import platform
import time
from pathlib import Path

import jax

_KEPT_S = 14 * 24 * 3600


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "oarlock"


def keep_programs() -> None:
    """Turn JAX's compilation cache on, unless the user has chosen where it is or turned it off."""
    read = jax.config.values
    # Only process 0 would write, and compiling on GPUs waits for every process to join in.
    is_alone = jax.process_count() == 1
    if read["jax_compilation_cache_dir"] or not (is_alone and read["jax_enable_compilation_cache"]):
        return
    # Machines may share a home folder, and a program is compiled for one CPU's instructions.
    own = folder() / "programs" / platform.node()
    with contextlib.suppress(OSError):
        own.mkdir(0o700, parents=True, exist_ok=True)
        # JAX's own size limit stops all writing for good if a process is killed in a write.
        for path in own.parent.glob("*/*-cache"):
            if path.stat().st_mtime < time.time() - _KEPT_S:
                path.unlink()
    if os.access(own, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(own))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        # Or a profile would show the source lines of whichever version compiled the program.
        jax.config.update("jax_compilation_cache_include_metadata_in_key", True)
