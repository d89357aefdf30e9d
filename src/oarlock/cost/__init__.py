"""What a function or a set of tables will cost, from shapes alone.

`estimate` prices any JAX function on some `Hardware`, `measure` runs it, and `compare` sets either
beside a profile. `Traffic` and `Plan` are the input and the result of `Embedding.plan`.

Other packages of Oarlock use the modules without an underscore. Of those, only `estimator` imports
JAX, so that a profile can be read without it.
"""

import lazy_loader

# Names load on first use. __init__.pyi lists them.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
