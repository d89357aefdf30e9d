import dataclasses
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import oarlock
import oarlock.testing

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from headings: a repeated one gets a number."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    slugs = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    return {f"{s}-{n}" if (n := slugs[:i].count(s)) else s for i, s in enumerate(slugs)}


def resolves(page, link):
    file, _, anchor = link.partition("#")
    target = page.parent / file if file else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)", re.sub(r"`[^`]*`", "", prose(page)))
    assert [link for link in links if not resolves(page, link)] == []


def exists(name, keywords):
    path, _, last = name.rpartition(".")
    try:
        owner = pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        return False
    if inspect.ismodule(owner) and last not in owner.__all__:
        return False
    if not hasattr(owner, last):
        # A field without a default is no attribute of its class.
        return dataclasses.is_dataclass(owner) and last in owner.__dataclass_fields__
    return not keywords or set(keywords) <= set(inspect.signature(getattr(owner, last)).parameters)


def test_names_and_keywords_on_the_capabilities_page_exist():
    page = prose(ROOT / "docs/reference/capabilities.md")
    uses = re.findall(r"\b(?:ol|oarlock)((?:\.\w+)+)(\([^)]*\))?", page)
    assert uses
    assert [
        f"oarlock{name}{arguments}"
        for name, arguments in uses
        if not exists(f"oarlock{name}", re.findall(r"(\w+)=", arguments))
    ] == []


def public_objects(module):
    for name in module.__all__:
        if inspect.ismodule(value := getattr(module, name)):
            yield from public_objects(value)
        else:
            yield f"{module.__name__}.{name}", value


def test_the_api_reference_has_every_public_name():
    text = "".join(page.read_text() for page in ROOT.glob("docs/reference/api/*.md"))
    listed = [pkgutil.resolve_name(name) for name in re.findall(r"^::: (.*)", text, re.MULTILINE)]
    public = [*public_objects(oarlock), *public_objects(oarlock.testing)]
    assert [name for name, value in public if value not in listed] == []
