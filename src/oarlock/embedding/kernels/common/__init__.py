"""What the compiled back ends share.

`rules.h` has each optimizer's formula, and `numerics.h` the scalar functions, for both C++ and
CUDA. The Python modules put a call's operands into the form that those back ends take.
"""
