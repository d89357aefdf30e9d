"""Train models with large embedding tables on JAX."""

import lazy_loader

# Names load on first use, so that `oarlock --help` and the pytest plugin do not import JAX.
# __init__.pyi lists them.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if name == "__version__":
        from importlib import metadata

        return metadata.version("oarlock")
    return _load(name)
