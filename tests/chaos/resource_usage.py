"""Samples the memory and open files of long-lived processes after each round, to find leaks. Linux only."""

import statistics
from collections import defaultdict
from pathlib import Path

_MIN_SAMPLES = 12
_MEMORY_GROWTH = 1.10
_MORE_FILES = 10


class ResourceUsage:
    def __init__(self):
        self._samples = defaultdict(list)

    def sample(self, name, pid):
        """Take one sample, and return it as text."""
        process = Path("/proc", str(pid))
        status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
        mebibytes, files = int(status["VmRSS"].split()[0]) / 1024, len(list((process / "fd").iterdir()))
        self._samples[name].append((mebibytes, files))
        return f"{name} {mebibytes:.1f} MiB, {files} files"

    def trends(self):
        """Yield (text, whether usage is flat) for each process, from its second and last quarter of samples.

        The first quarter is left out, since the watch cache's history and the allocator are still filling.
        """
        for name, samples in self._samples.items():
            if len(samples) >= _MIN_SAMPLES:
                quarter = len(samples) // 4
                (memory, files), (last_memory, last_files) = (
                    map(statistics.median, zip(*part, strict=True))
                    for part in (samples[quarter : 2 * quarter], samples[-quarter:])
                )
                text = (
                    f"{name}: {memory:.1f} to {last_memory:.1f} MiB, {files:g} to {last_files:g} open files"
                )
                yield text, last_memory <= _MEMORY_GROWTH * memory and last_files <= files + _MORE_FILES
