import logging
import threading

import pytest

from oarlock._base import notices


def test_python_gets_a_warning_and_a_line_on_standard_error(capsys):
    with pytest.warns(UserWarning, match="^100% wrong$"):
        notices.warn("100% wrong")
    notices.inform("100% fine\x1b[2J")
    assert capsys.readouterr() == ("", "100% fine\\x1b[2J\n")


def test_a_display_gets_both_as_lines_until_its_block_ends(capsys):
    lines = []
    with notices.shown_by(lines.append):
        notices.warn("odd")
        notices.inform("fine")
    notices.inform("later")
    assert lines == ["Warning: odd", "fine"]
    assert capsys.readouterr().err == "later\n"


def test_a_run_collects_each_of_its_own_warnings_once():
    lines = []
    with notices.shown_by(lines.append), notices.collecting_warnings() as collected:
        notices.warn("odd")
        notices.warn("odd")
        notices.warn("of the report", collect=False)
        other = threading.Thread(target=notices.warn, args=["of a server"])
        other.start()
        other.join()
    assert collected == ["odd"]
    assert lines == ["Warning: odd", "Warning: of the report", "Warning: of a server"]


def test_an_application_that_turns_logging_off_still_gets_warnings():
    logging.disable()
    try:
        with notices.collecting_warnings() as collected, pytest.warns(UserWarning, match="odd"):
            notices.warn("odd")
    finally:
        logging.disable(logging.NOTSET)
    assert collected == ["odd"]
