"""Offline HTML pages from plain data. It is for Oarlock's own use, and has no public names."""
