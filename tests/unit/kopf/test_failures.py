from vnodeslice_kopf._failures import Failures, Outcome, result_of


def noted(*outcomes):
    failures = Failures()
    for outcome in outcomes:
        failures.note(outcome)
    return failures


def test_one_handlers_success_does_not_hide_anothers_failures():
    failures = noted(Outcome("a", "down"), Outcome("b"), Outcome("a", "still down"), Outcome("c", "once"))
    assert failures.worst() == (2, "a: still down")
    failures.note(Outcome("a"))
    assert failures.worst() == (1, "c: once")


def test_a_permanent_error_stands_until_a_later_change_is_handled():
    failures = noted(Outcome("create", "bad", permanent=True, change=1), Outcome("other", change=1))
    failures.note(Outcome("timer", "down", background=True))
    failures.settle([])
    assert failures.worst() == (0, "create: bad")
    failures.note(Outcome("update", change=2))
    assert failures.worst() == (1, "timer: down")


def test_a_failure_that_kopf_will_not_retry_goes_unless_it_has_just_happened():
    failures = noted(Outcome("event", "down"))
    failures.settle([Outcome("event", "down")])
    assert failures.worst() == (1, "event: down")
    failures.settle([])
    assert failures.worst() == (0, "")


def test_an_events_result_is_that_of_its_worst_handler():
    fine, down, bad = Outcome("a"), Outcome("b", "down"), Outcome("c", "bad", permanent=True)
    assert result_of([fine], delayed=False) == "success"
    assert result_of([], delayed=True) == "requeue"
    assert result_of([fine, down], delayed=True) == "error"
    assert result_of([down, bad], delayed=True) == "permanent_error"
