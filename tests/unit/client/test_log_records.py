"""What becomes of users' text and of repeated tracebacks, under a formatter of the user's."""

import logging

import pytest

from vnodeslice._log_records import EscapingFormatter, RecordFilter

FORGED = "bad\x1b[2J\r\nERROR forged"


def raised(error, cause=None):
    try:
        raise error from cause
    except BaseException as caught:
        return caught


def record(error=None, message="failed", *args, at=0.0):
    info = error and (type(error), error, error.__traceback__)
    return logging.makeLogRecord({"msg": message, "args": args, "exc_info": info, "created": at})


def shown(each, record_filter=None):
    assert (record_filter or RecordFilter()).filter(each)
    return logging.Formatter().format(each)


def with_note():
    (error := ValueError()).add_note(FORGED)
    return error


@pytest.mark.parametrize(
    "each",
    [
        record(None, "%s", FORGED),
        record(raised(ValueError(FORGED))),
        record(raised(KeyError(), raised(ValueError(FORGED)))),
        record(raised(ExceptionGroup("several", [ValueError(FORGED)]))),
        record(raised(with_note())),
    ],
)
def test_users_text_stays_text(each):
    _, *others = lines = shown(each).split("\n")
    assert all(line.isprintable() for line in lines)
    assert all(line.startswith(" ") for line in others)
    assert r"bad\x1b[2J\r" in "".join(lines)


def test_an_ordinary_record_is_left_to_the_formatter():
    each = record(raised(ValueError("plain")), "%s failed", "ключ")
    RecordFilter().filter(each)
    assert (each.msg, each.args, each.exc_text) == ("%s failed", ("ключ",), None)


def test_a_traceback_is_shown_once_a_minute_whatever_its_text():
    record_filter = RecordFilter()
    records = [record(raised(ValueError(f"key {at}")), at=at) for at in (0, 1, 59, 60, 61)]
    texts = [shown(each, record_filter) for each in records]
    assert ["Traceback" in text for text in texts] == [True, False, False, True, False]
    assert texts[2] == "failed\n  ValueError: key 59 (repeat 2 of a traceback from 59 s ago)"
    assert all(each.exc_info for each in records)
    for other in (raised(KeyError()), raised(ValueError(), KeyError())):
        assert "Traceback" in shown(record(other, at=61), record_filter)


def test_an_error_that_cannot_be_shown_or_causes_itself_does_not_fail_the_caller():
    class Unprintable(Exception):
        def __str__(self):
            raise RuntimeError

    error, record_filter = raised(Unprintable()), RecordFilter()
    error.__cause__ = error
    assert all("Unprintable" in shown(record(error), record_filter) for _ in range(2))
    assert record_filter.filter(record(None, "%d", "text"))


def test_the_default_format_keeps_both_ends_of_a_very_long_record():
    text = EscapingFormatter().format(record(None, "start" + "x" * 1_000_000 + "end\x1b"))
    assert (text[:5], text[-7:], len(text) < 66_000) == ("start", r"end\x1b", True)
    assert "[934473 characters are left out]" in text
