"""HTML elements, and the page around them.

Pages show names that come from users' files, so escaping is not left to the caller. Every `str` is
text and is escaped. Only `Html` is markup, and `tag` is the way to make it.
"""

import base64
import hashlib
import html
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib import resources
from typing import TypeAlias

from oarlock._base.types import Json


@dataclass(frozen=True)
class Html:
    """Markup that is safe to put into a page as it is."""

    markup: str


#: What an element may hold: markup, text, nothing, or any nest of those.
Content: TypeAlias = "Html | str | Iterable[Content] | None"
#: These have no content and no closing tag.
_VOID_ELEMENTS = "img", "input", "meta"


def tag(name: str, /, *content: Content, **attributes: object) -> Html:
    """Makes an element.

    Args:
        name: Such as "p".
        *content: What goes into it. Text is escaped.
        **attributes: `class_` stands for "class", and `data_x` for "data-x". True writes an
            attribute without a value, and None or False leaves it out.

    Example:
        >>> from oarlock.html.elements import tag
        >>> tag("p", "1 < 2", [tag("b", "!"), None], class_="note", id=None).markup
        '<p class="note">1 &lt; 2<b>!</b></p>'
    """
    written = "".join(
        f' {key.strip("_").replace("_", "-")}="{_attribute_value(value)}"'
        for key, value in attributes.items()
        if value is not None and value is not False
    )
    if name in _VOID_ELEMENTS:
        return Html(f"<{name}{written}>")
    return Html(f"<{name}{written}>{_markup(content)}</{name}>")


def json_script(value: Json) -> Html:
    """An element that holds JSON for a script to read."""
    text = json.dumps(value, separators=(",", ":"), allow_nan=False)
    # A "<" within a string could end the element.
    return tag("script", Html(text.replace("<", "\\u003c")), type="application/json")


def section(title: str, *content: Content, note: str | None = None) -> Html:
    """A section with a heading and perhaps a note below it. Its id is made from the title."""
    note_paragraph = tag("p", note, class_="note") if note else None
    anchor = title.lower().replace(" ", "-")
    return tag("section", tag("h2", title), note_paragraph, content, id=anchor)


def tiles(figures: Mapping[str, str]) -> Html:
    """A row of headline figures, each under its name."""
    items = [tag("div", tag("dt", name), tag("dd", value)) for name, value in figures.items()]
    return tag("dl", items, class_="tiles")


def page(title: str, subtitle: str, *content: Content) -> bytes:
    """A whole page in UTF-8, with the style sheet and the scripts in it.

    Its content security policy allows only those, and images that the page itself holds. So it
    would load and run nothing else even if some text were left unescaped.
    """
    style = _read_asset("page.css")
    script = _read_asset("tables.js") + _read_asset("timeline.js")
    policy = (
        f"default-src 'none'; style-src {_policy_hash(style)}; script-src {_policy_hash(script)}; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{title}: {subtitle}"),
        tag("style", Html(style)),
    ]
    header = tag("header", tag("h1", title), tag("p", subtitle, class_="note"))
    body = tag("body", tag("main", header, content), tag("script", Html(script)))
    document = tag("html", tag("head", head), body, lang="en")
    # A name from a file may hold a lone surrogate, which UTF-8 cannot encode.
    return f"<!doctype html>{document.markup}\n".encode(errors="replace")


def _markup(content: Content) -> str:
    if isinstance(content, Html):
        return content.markup
    if isinstance(content, str):
        return html.escape(content)
    return "".join(map(_markup, content)) if content else ""


def _attribute_value(value: object) -> str:
    if value is True:
        return ""
    if isinstance(value, float):
        return f"{value:.6g}"
    return html.escape(str(value))


def _read_asset(name: str) -> str:
    return (resources.files("oarlock.html") / name).read_text("utf-8")


def _policy_hash(source: str) -> str:
    """How a content security policy names an inline style sheet or script."""
    digest = hashlib.sha256(source.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"
