"""The folder for what is kept between runs only to save time, such as compiled programs."""

import contextlib
import os
import platform
import time
from pathlib import Path

import jax

#: A compiled program is removed two weeks after it was written.
_KEPT_S = 14 * 24 * 3600


def folder() -> Path:
    """Oarlock's folder in the user's cache. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "oarlock"


def keep_programs() -> None:
    """Turn JAX's compilation cache on, unless the user has chosen where it is or turned it off."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return
    # Only process 0 would write, and compiling on GPUs waits for every process to join in.
    if jax.process_count() > 1:
        return
    # Machines may share a home folder, and a program is compiled for one CPU's instructions.
    programs = folder() / "programs" / platform.node()
    with contextlib.suppress(OSError):
        programs.mkdir(0o700, parents=True, exist_ok=True)
        # JAX's own size limit stops all writing for good if a process is killed in a write.
        for path in programs.parent.glob("*/*-cache"):
            if path.stat().st_mtime < time.time() - _KEPT_S:
                path.unlink()
    if os.access(programs, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(programs))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        # Otherwise a profile would show the source lines of whichever version compiled first.
        jax.config.update("jax_compilation_cache_include_metadata_in_key", True)
