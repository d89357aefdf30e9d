"""The ready ranking models.

`families` lists them, `layout` has their tables, `network` is their dense part, `architecture` has
the settings that shape their weights, and `model` is a trained one that predicts.
"""
