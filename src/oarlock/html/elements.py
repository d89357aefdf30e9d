"""Elements, and the page around them. Every `str` is text, and only `tag` makes markup."""

import base64
import hashlib
import html
import json
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import resources
from typing import Any, TypeAlias


@dataclass(frozen=True)
class Html:
    markup: str


Content: TypeAlias = "Html | str | Iterable[Content] | None"
_VOID = "img", "input", "meta"


def tag(name: str, /, *content: Content, **attributes: object) -> Html:
    """`class_` and `data_x` stand for "class" and "data-x". None and False leave one out."""
    written = "".join(
        f' {key.strip("_").replace("_", "-")}="{_attribute(value)}"'
        for key, value in attributes.items()
        if value is not None and value is not False
    )
    closing = "" if name in _VOID else f"{_markup(content)}</{name}>"
    return Html(f"<{name}{written}>{closing}")


def data(value: Any) -> Html:
    """JSON for a script to read. No "<" is left in it that could end the element."""
    text = json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return tag("script", Html(text), type="application/json")


def section(title: str, *content: Content, note: str | None = None) -> Html:
    anchor = title.lower().replace(" ", "-")
    return tag(
        "section", tag("h2", title), note and tag("p", note, class_="note"), content, id=anchor
    )


def tiles(figures: dict[str, str]) -> Html:
    """Headline figures by name."""
    each = (tag("div", tag("dt", name), tag("dd", value)) for name, value in figures.items())
    return tag("dl", each, class_="tiles")


def page(title: str, subtitle: str, *content: Content) -> bytes:
    """Its policy allows this style, this script and images that it holds, and no loads."""
    style, script = _asset("page.css"), _asset("tables.js") + _asset("timeline.js")
    policy = (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; "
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
    whole = tag("html", tag("head", head), body, lang="en")
    return f"<!doctype html>{whole.markup}\n".encode(errors="replace")


def _markup(content: Content) -> str:
    if isinstance(content, Html):
        return content.markup
    if isinstance(content, str):
        return html.escape(content)
    return "".join(map(_markup, content or ()))


def _attribute(value: object) -> str:
    return (
        ""
        if value is True
        else html.escape(f"{value:.6g}" if isinstance(value, float) else str(value))
    )


def _asset(name: str) -> str:
    return (resources.files("oarlock.html") / name).read_text("utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
