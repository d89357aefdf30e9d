"""Takes profiles, in this process or from a running job.

- `recording` runs XLA's profiler in this process.
- `server` lets others do that over gRPC, and `client` and `snapshots` are the other end.
- `analysis_server` serves a folder of captures, and takes new ones on request.
- `protocol` has the gRPC services' messages, and `rpc` the plumbing that both ends share.

This file imports none of them, because recording must work without gRPC, and a client without JAX.
"""
