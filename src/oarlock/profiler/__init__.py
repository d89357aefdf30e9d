"""Captures profiles of JAX programs, and says where the time went.

`record` profiles a block of code in this process. `capture` and `snapshot` fetch a profile from a
job that has called `start_server`. `read` analyses a profile, and `diff` compares two.

Each folder has one job, and imports only those above it in this list:

- `formats` reads XLA's and Chrome's files into one kind of trace.
- `analysis` finds the operations and steps in a trace, and adds up their time.
- `render` shows an analysis as text, as a page or as a Chrome trace.
- `capturing` takes profiles, in this process or over gRPC.
"""

import lazy_loader

# Names load on first use, so that reading a profile needs no JAX, and recording one no gRPC.
# __init__.pyi lists them.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
