"""A pytest plugin that says which tests run: the wide ones on request, and in CI all others."""

import pytest

#: With `--no-skips`, a test may skip only for what no script can install: hardware, the public
#: data sets, and a user's rights.
EXPECTED_SKIPS = ("finds no gpu", "finds no tpu", "oarlock_test_data", "this user may not")


def pytest_addoption(parser):
    parser.addoption("--wide", action="store_true", help="Also run the tests marked `wide`.")
    parser.addoption(
        "--no-skips",
        action="store_true",
        help="Fail a test that skips for want of something that could be installed.",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "wide: a further case of a matrix, for `make test-all`.")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("wide"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("wide")])
        items[:] = [item for item in items if not item.get_closest_marker("wide")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return without_skip(item.config, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return without_skip(collector.config, (yield))


def without_skip(config, report):
    if report.skipped and config.getoption("no_skips") and not hasattr(report, "wasxfail"):
        _, _, reason = report.longrepr
        if not any(expected in reason.lower() for expected in EXPECTED_SKIPS):
            report.outcome, report.longrepr = "failed", f"This skip is not expected. {reason}"
    return report
