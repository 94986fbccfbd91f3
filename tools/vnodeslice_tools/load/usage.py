"""Reads the CPU and memory use of local processes from /proc. Without /proc, nothing is reported."""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

MACHINE = "machine"
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_MIN_SECONDS = 0.25
"""CPU time is counted in ticks. Over a shorter interval, a single tick would look like several cores."""


class UsageSample(NamedTuple):
    time: float
    cpu_seconds: Mapping[str, float]

    def cores_since(self, earlier: "UsageSample", name: str) -> float:
        used = self.cpu_seconds.get(name, 0) - earlier.cpu_seconds.get(name, 0)
        return round(used / max(self.time - earlier.time, _MIN_SECONDS), 3)


def process_usage(pid: int) -> tuple[float, int]:
    """Return a process's CPU seconds and resident bytes. Raise OSError if it has exited."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    resident_bytes = int(fields[21]) * os.sysconf("SC_PAGE_SIZE")
    return (int(fields[11]) + int(fields[12])) / _TICKS_PER_SECOND, resident_bytes


def processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return os.uname().machine


class UsageSampler:
    """Samples processes by name. The CPU time of a restarted process is added to its predecessor's."""

    def __init__(self) -> None:
        self.peak_bytes: Counter[str] = Counter()
        self._seconds: dict[tuple[str, int], float] = {}

    def read(self, pids: Mapping[str, int]) -> UsageSample:
        for name, pid in pids.items():
            with contextlib.suppress(OSError):
                self._seconds[name, pid], resident = process_usage(pid)
                self.peak_bytes[name] = max(self.peak_bytes[name], resident)
        totals: dict[str, float] = {}
        for (name, _), seconds in self._seconds.items():
            totals[name] = totals.get(name, 0) + seconds
        with contextlib.suppress(OSError), Path("/proc/stat").open() as file:
            user, nice, system, _, _, interrupts, soft = map(int, file.readline().split()[1:8])
            totals[MACHINE] = (user + nice + system + interrupts + soft) / _TICKS_PER_SECOND
        return UsageSample(time.monotonic(), totals)
