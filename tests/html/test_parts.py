import json
import re

import pytest

from oarlock.html import elements
from oarlock.html.charts import Axis
from oarlock.html.numbers import format_amount, format_share, format_time
from oarlock.html.tables import MAX_ROWS, Name, table


def test_text_and_attributes_are_escaped():
    made = elements.tag(
        "p", "<b>", [None, elements.tag("i", "&")], title='"><', hidden=True, id=None
    )
    assert made.markup == '<p title="&quot;&gt;&lt;" hidden="">&lt;b&gt;<i>&amp;</i></p>'


def test_data_cannot_end_its_script():
    value = ["</script><!--"]
    inner = re.fullmatch("<script[^>]*>([^<]*)</script>", elements.json_script(value).markup)
    assert json.loads(inner[1]) == value


def test_the_policy_allows_no_loads_and_no_other_script():
    policy = re.search(r'Policy" content="([^"]*)', elements.page("a", "b").decode())[1]
    assert policy.startswith("default-src &#x27;none&#x27;;") and "unsafe" not in policy


def test_a_long_table_says_what_it_leaves_out():
    markup = table(["Name"], [[Name("row")]] * (MAX_ROWS + 1)).markup
    assert markup.count("<td") == MAX_ROWS and "1,000 of 1,001" in markup


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (format_time(None), "unknown"),
        (format_time(0), "0"),
        (format_time(0.006), "6.00 ns"),
        (format_time(999.7), "1.00 ms"),
        (format_time(4.2e9), "4,200 s"),
        (format_amount(None), "unknown"),
        (format_amount(999), "999"),
        (format_amount(12_345_678, "B"), "12.3 MB"),
        (format_share(1e-9), "<0.1%"),
        (format_share(0), "0.0%"),
    ],
)
def test_figures(text, expected):
    assert text == expected


def test_ticks_are_round():
    assert Axis("", 0, 130).ticks() == [0, 20, 40, 60, 80, 100, 120]
    assert Axis("", 0.05, 300, is_log=True).ticks() == [0.1, 1, 10, 100]
    assert Axis("", 3, 3).ticks() == [3]
