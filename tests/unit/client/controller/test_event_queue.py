from vnodeslice._controller.backend import ObjectId, RecordedEvent
from vnodeslice._controller.event_queue import (
    BURST,
    MAX_ATTEMPTS,
    MAX_QUEUED,
    REFILL_SECONDS,
    EventQueue,
    Subject,
)


def subject(name="a", message="hello"):
    return Subject(ObjectId("v1", "Pod", "ns", name), "uid", RecordedEvent("Reason", message))


def test_repeats_are_counted_and_sent_at_most_once_a_second():
    queue = EventQueue()
    queue.add(subject(), 0)
    series = queue.take(0)
    assert all(queue.add(subject(), 0.5) for _ in range(1000))
    assert (queue.take(0.9), queue.take(1), series.count, len(queue)) == (None, series, 1001, 0)


def test_one_objects_different_events_are_limited_and_cost_others_nothing():
    queue = EventQueue()
    assert sum(queue.add(subject(message=str(number)), 0) for number in range(100)) == BURST
    assert queue.add(subject("b"), 0)
    assert [queue.add(subject(message=text), REFILL_SECONDS) for text in "xy"] == [True, False]


def test_the_queue_and_the_retries_are_bounded():
    queue = EventQueue()
    assert sum(queue.add(subject(str(number)), 0) for number in range(2 * MAX_QUEUED)) == MAX_QUEUED
    attempts = 0
    while series := queue.take(0, flushing=True):
        attempts += 1
        queue.retry(series)
    assert attempts == MAX_ATTEMPTS * MAX_QUEUED
