"""The CPU and memory of processes on this machine, from /proc. Where there is none, nothing is known."""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

MACHINE = "machine"
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_LEAST_SECONDS = 0.25
"""CPU time comes in ticks, and one tick over a shorter time would look like whole cores."""


class UsageSample(NamedTuple):
    time: float
    cpu_seconds: Mapping[str, float]

    def cores_since(self, earlier: "UsageSample", name: str) -> float:
        used = self.cpu_seconds.get(name, 0) - earlier.cpu_seconds.get(name, 0)
        return round(used / max(self.time - earlier.time, _LEAST_SECONDS), 3)


def process_usage(pid: int) -> tuple[float, int]:
    """Its CPU seconds, and the bytes that it has resident. Raises OSError if it has ended."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / _TICKS_PER_SECOND, int(fields[21]) * os.sysconf(
        "SC_PAGE_SIZE"
    )


def processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return os.uname().machine


class UsageSampler:
    """A name's CPU time adds up over the processes that have had it."""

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
