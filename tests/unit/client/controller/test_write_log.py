import pytest

from vnodeslice._controller.backend import ObjectId
from vnodeslice._controller.write_log import MAX_OBJECTS, WriteLog

POD = ObjectId("v1", "Pod", "ns", "a")


@pytest.mark.parametrize(
    ("per_second", "changing", "warnings"), [(50, True, 2), (50, False, 0), (5, True, 0)], ids=str
)
def test_only_fast_writes_that_change_the_object_are_warned_of_once_a_minute(per_second, changing, warnings):
    log, writes = WriteLog(), range(100 * per_second)
    assert sum(bool(log.note("key", POD, str(n * changing), n / per_second)) for n in writes) == warnings


def test_the_least_recently_written_objects_are_forgotten():
    log = WriteLog()
    for number in range(MAX_OBJECTS + 1):
        log.note(str(number), POD, "1", 0)
    assert (log.has_written("0", POD), log.has_written("1", POD)) == (False, True)
