"""Reads tables from files and from memory, keeps their rows on disk, and shuffles them.

Nothing here knows of a model. `sources` opens each file format, `cells` and `spelling` give every
value one textual form, `column_store` and `shuffling` hold more rows than fit in memory, and
`reader` joins these into `oarlock.Reader`.
"""
