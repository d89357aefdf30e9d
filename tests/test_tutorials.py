from pathlib import Path

import pytest

from tests.tutorials import TutorialError, follow, shows

PAGES = sorted((Path(__file__).parent.parent / "docs/tutorials").glob("*.md"))


@pytest.mark.optimised
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_tutorial_prints_what_it_shows(page, tmp_path):
    assert follow(page, tmp_path) == page.read_text().count("```text")


@pytest.mark.parametrize(
    ("shown", "is_true"),
    [
        ("1,000 rows of ad7\nAUC 0.75  9 rows/s\nend", True),
        ("...\nend", True),
        ("1,000 rows of ad7\n...", True),
        ("1,000 rows of ad7\nend", False),
        ("1,001 rows of ad7\n...", False),
        ("1,000 rows of ad8\n...", False),
        ("...\nAUC 0.79\n...", False),
        ("...\nend\n...\nend", False),
        ("", False),
    ],
)
def test_only_speeds_and_small_errors_may_differ(shown, is_true):
    assert shows(shown, "1,000 rows of ad7\n\nAUC 0.7567 31,000 rows/s\nend\n") == is_true


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ("```sh\nfalse\necho late\n```", "status 1"),
        ("```sh\necho 3\n```\n```text\n4\n```", "but the output is"),
        ("```sh\necho localhost:8501\n```", "no server"),
    ],
)
def test_a_page_that_is_wrong_fails(blocks, message, tmp_path):
    (tmp_path / "page.md").write_text(blocks)
    with pytest.raises(TutorialError, match=message):
        follow(tmp_path / "page.md", tmp_path)
