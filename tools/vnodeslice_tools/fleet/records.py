"""Writes and reads a replica's record of its work: JSON lines, unbuffered so that a kill -9 loses none."""

import itertools
import math
import time
from dataclasses import replace
from pathlib import Path

import msgspec

from vnodeslice_tools.history import AckedWrite, Work


def now() -> float:
    """Read a clock that all processes on one machine share."""
    return time.clock_gettime(time.CLOCK_MONOTONIC)


class _Began(msgspec.Struct, array_like=True, tag="began"):
    number: int
    time: float
    key: str
    token: int
    read: int


class _Wrote(msgspec.Struct, array_like=True, tag="wrote"):
    number: int
    time: float
    began: float
    version: int


class _Ended(msgspec.Struct, array_like=True, tag="ended"):
    number: int
    time: float
    finished: bool


class Recorder:
    def __init__(self, path: Path) -> None:
        self._file = path.open("wb", buffering=0)
        self._numbers = itertools.count()

    def began(self, key: str, token: int, read: int) -> int:
        """Record the start of a reconcile, and return the number to pass to `wrote` and `ended`."""
        number = next(self._numbers)
        self._append(_Began(number, now(), key, token, read))
        return number

    def wrote(self, number: int, began: float, version: int) -> None:
        self._append(_Wrote(number, now(), began, version))

    def ended(self, number: int, finished: bool) -> None:
        self._append(_Ended(number, now(), finished))

    def _append(self, record: msgspec.Struct) -> None:
        self._file.write(msgspec.json.encode(record) + b"\n")


class RecordReader:
    """Follows one replica's record file as it grows."""

    def __init__(self, path: Path, member: str) -> None:
        self.path = path
        self._member = member
        self._offset = 0
        self._decoder = msgspec.json.Decoder(_Began | _Wrote | _Ended)
        self._running: dict[int, Work] = {}
        self._ended: list[Work] = []
        self.last_finished: dict[str, Work] = {}

    def catch_up(self) -> None:
        with self.path.open("rb") as file:
            file.seek(self._offset)
            text = file.read()
        complete_lines = text[: text.rfind(b"\n") + 1]
        self._offset += len(complete_lines)
        for record in self._decoder.decode_lines(complete_lines):
            if isinstance(record, _Began):
                self._running[record.number] = Work(
                    record.key, self._member, record.token, record.time, math.inf, record.read, finished=False
                )
            elif isinstance(record, _Wrote):
                work = self._running[record.number]
                write = AckedWrite(record.version, record.began, record.time)
                self._running[record.number] = replace(work, writes=(*work.writes, write))
            else:
                work = replace(self._running.pop(record.number), end=record.time, finished=record.finished)
                self._ended.append(work)
                if work.finished:
                    self.last_finished[work.key] = work

    def history(self, until: float) -> list[Work]:
        """Return all work so far. Work that is still running is given the end time `until`."""
        self.catch_up()
        return self._ended + self._still_running(until)

    def take(self, until: float) -> tuple[list[Work], list[Work]]:
        """Return the work that has ended, which is then forgotten, and the work that is still running."""
        self.catch_up()
        ended, self._ended = self._ended, []
        return ended, self._still_running(until)

    def _still_running(self, until: float) -> list[Work]:
        return [replace(work, end=max(until, work.start)) for work in self._running.values()]
