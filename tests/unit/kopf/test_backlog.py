from vnodeslice_kopf._backlog import MAX_EVENTS, Backlog


def at(version, **metadata):
    return {"metadata": {"resourceVersion": str(version), **metadata}}


def drain(backlog):
    taken = [backlog.take() for _ in range(len(backlog))]
    return [(event.type, event.body["metadata"]["resourceVersion"], stale) for event, stale in taken]


def test_events_are_stale_until_one_shows_the_last_patch():
    backlog = Backlog()
    backlog.patched(at(10))
    for version in (9, 10, 11):
        backlog.add("MODIFIED", at(version))
    assert [stale for _, _, stale in drain(backlog)] == [True, False, False]


def test_once_the_last_finalizer_is_removed_only_the_deletion_is_trusted():
    backlog = Backlog()
    backlog.patched(at(10, deletionTimestamp="2026-01-01T00:00:00Z"))
    backlog.add("MODIFIED", at(10))
    backlog.add("DELETED", at(10))
    assert backlog.ends_in_deletion
    assert drain(backlog) == [("MODIFIED", "10", True), ("DELETED", "10", False)]


def test_a_patch_is_not_awaited_after_a_restore_or_without_ordered_versions():
    for version in ("5", "opaque"):
        backlog = Backlog()
        backlog.add(None, at(9))
        backlog.take()
        backlog.patched(at(10))
        backlog.add("MODIFIED", at(version))
        assert drain(backlog) == [("MODIFIED", version, False)]


def test_a_replay_is_left_out_if_an_event_waits_or_is_coming():
    backlog = Backlog()
    backlog.patched(at(10))
    backlog.replay(at(9))
    assert not backlog
    backlog.replay(at(10))
    backlog.replay(at(10))
    assert drain(backlog) == [("MODIFIED", "10", False)]


def test_an_interrupted_event_runs_again_but_is_stale_if_a_later_one_has_come():
    backlog = Backlog()
    backlog.add("ADDED", at(1))
    backlog.put_back(backlog.take()[0])
    event, stale = backlog.take()
    assert (event.type, stale) == ("ADDED", False)
    backlog.put_back(event)
    backlog.add("MODIFIED", at(2))
    assert drain(backlog) == [("ADDED", "1", True), ("MODIFIED", "2", False)]


def test_a_full_backlog_keeps_the_first_event_and_the_latest():
    backlog = Backlog()
    backlog.add(None, at(1))
    for version in range(2, 1001):
        backlog.add("MODIFIED", at(version))
    events = drain(backlog)
    assert (len(events), events[0][0], events[-1][1]) == (MAX_EVENTS, None, "1000")
