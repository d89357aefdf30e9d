"""A Griffe extension that shows the examples in docstrings as code."""

import re

import griffe


class Examples(griffe.Extension):
    """Griffe takes a section "Example" for a note in Markdown, and only "Examples" for code."""

    def on_instance(self, *, obj, **_):
        if obj.docstring is not None:
            text = obj.docstring.value
            obj.docstring.value = re.sub(r"^Example:$", "Examples:", text, flags=re.MULTILINE)
