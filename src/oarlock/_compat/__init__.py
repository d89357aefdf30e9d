"""Everything that Oarlock uses of what is undocumented in JAX, or differs between its versions.

When a new release of JAX breaks something, the repair should be in this package. Its smaller
helpers are imported from here, and __init__.pyi lists them. The larger subjects, such as `jaxprs`
and `elements`, are imported as modules.
"""

import lazy_loader

# Names load on first use, so that the pytest plugin can use `pytest_internals` without JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
