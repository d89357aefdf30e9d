"""The page, in a browser."""

import pytest

import oarlock as ol
from tests.browser import HOSTILE, new_page
from tests.profiler.traces import event, on_tpu, op, write


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    ops = [
        op(
            HOSTILE,
            0,
            500,
            flops=10**9,
            bytes_accessed=10**6,
            source=HOSTILE,
            tf_op=f"a/{HOSTILE}:",
        ),
        op("unmeasured", 500, 200),
        *(
            op(f"dot.{i}", 700 + 30 * i, 20 + i, flops=10 ** (i + 1), bytes_accessed=99)
            for i in range(10)
        ),
    ]
    path = write(folder / "a.xplane.pb", on_tpu(*ops, host=[event(HOSTILE, 0, 1000, step_num=1)]))
    ol.profiler.read(path, "h100").write_html(folder / "a.html")
    with new_page() as (page, heard):
        page.goto((folder / "a.html").as_uri())
        yield page, heard


def names(page):
    return page.locator("#operations tbody tr:visible td:first-child").all_text_contents()


def test_it_loads_nothing_and_names_stay_text(opened):
    page, heard = opened
    assert names(page)[0] == HOSTILE and HOSTILE in page.inner_text("#largest-costs")
    assert page.evaluate("[window.ran, document.images.length]") == [None, 0]
    assert [request.url for request in heard] == [page.url]


def test_the_table_sorts_by_value_with_unknowns_last_and_filters(opened):
    page, _ = opened
    header = page.locator("#operations th", has_text="FLOPs")
    header.click()
    assert names(page)[:2] + names(page)[-1:] == ["dot.9", HOSTILE, "unmeasured"]
    header.click()
    assert names(page)[:2] + names(page)[-1:] == ["dot.0", "dot.1", "unmeasured"]
    page.fill("#operations input", "UNMEAS")
    assert names(page) == ["unmeasured"]
    page.fill("#operations input", "")
    page.locator("#operations th", has_text="Self").click()


def test_the_timeline_names_what_is_under_the_pointer_and_zooms(opened):
    page, heard = opened
    canvas = page.locator("canvas")
    canvas.hover(position={"x": 300, "y": 56})
    assert page.inner_text(".tip").startswith(f"{HOSTILE}\n500 µs")
    page.click("text=Zoom in")
    assert [canvas.get_attribute(f"data-{side}") for side in ("from", "to")] == ["250", "750"]
    canvas.press("d")
    assert canvas.get_attribute("data-from") == "325"
    page.click("text=Show all")
    assert canvas.get_attribute("data-to") == "1000" and len(heard) == 1


def test_the_roofline_has_a_point_for_each_measured_operation(opened):
    page, _ = opened
    assert page.locator("#roofline circle").count() == 11
    assert page.locator("#roofline polyline").count() == 1
