"""Train models with large embedding tables on JAX."""

from importlib.util import find_spec as _find_spec

import lazy_loader

# Names load on first use, so that `oarlock --help` and the pytest plugin do not import JAX.
# __init__.pyi lists them.
_load, _, __all__ = lazy_loader.attach_stub(__name__, __file__)

# `from oarlock import *` and `help(oarlock)` load every listed name, and must work without extras.
if _find_spec("sklearn") is None:
    __all__.remove("Classifier")
    __all__.remove("Regressor")


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> object:
    if name == "__version__":
        from importlib import metadata

        return metadata.version("oarlock")
    return _load(name)
