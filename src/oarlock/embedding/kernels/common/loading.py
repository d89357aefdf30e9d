"""Opens a library of compiled kernels."""

import ctypes
import re
from importlib.resources.abc import Traversable

import jaxlib.version


class UnusableError(Exception):
    """Says why some kernels cannot be used, as part of a sentence for the user."""


def open_library(path: Traversable, language: str) -> ctypes.CDLL:
    """Opens the kernels in `language`, such as "CUDA", if they suit the installed jaxlib.

    Raises:
        UnusableError: If they do not load, or were built for a newer jaxlib.
    """
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise UnusableError(
            f"the {language} kernels did not load ({error}); reinstall Oarlock"
        ) from None
    library.oarlock_jaxlib.restype = ctypes.c_char_p
    built_for = library.oarlock_jaxlib().decode()
    installed = jaxlib.version.__version__
    # Registering a handler from newer headers would break the whole of JAX's backend.
    if _release_numbers(built_for) > _release_numbers(installed):
        raise UnusableError(
            f"the {language} kernels were built for jaxlib {built_for}, newer than the installed "
            f"{installed}; reinstall Oarlock"
        )
    return library


def _release_numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]
