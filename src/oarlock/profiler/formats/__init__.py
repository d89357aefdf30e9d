"""Readers for the files that profilers write.

`files.load` tells the format of a file from its first bytes, and returns a `trace.Trace`, which is
the same for every format. To add a format, write a `parse(data, host)` and list it in `files`.
`hlo` reads the compiled programs that XLA stores in its profiles.
"""
