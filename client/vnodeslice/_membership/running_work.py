"""The users' code that is running under the gate, and its description for the log."""

import asyncio
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from vnodeslice._kube.errors import printable

_MAX_KEYS = 50
_MAX_STACKS = 5
_MAX_FRAMES = 8


class RunningWork:
    """A handler, singleton or `hold` block on the current task, or a function on the current thread."""

    __slots__ = ("key", "task", "thread")

    def __init__(self, key: str, task: "asyncio.Task[Any] | None") -> None:
        self.key, self.task, self.thread = key, task, threading.get_ident()

    @property
    def occupies_loop(self) -> bool:
        return self.task is not None and getattr(self.task.get_coro(), "cr_running", False)


def describe(running: list[RunningWork]) -> str:
    """Name the keys, and show where the work is. Work that is at the same place shares one stack."""
    frames = sys._current_frames()
    by_stack: dict[tuple[tuple[str, int, str], ...], list[str]] = {}
    for work in running:
        stack = [(f.f_code.co_filename, f.f_lineno, f.f_code.co_name) for f in _frames(work, frames)]
        by_stack.setdefault(tuple(stack[-_MAX_FRAMES:]), []).append(work.key)
    keys = list(dict.fromkeys(work.key for work in running))
    more = f" and {len(keys) - _MAX_KEYS} more" if len(keys) > _MAX_KEYS else ""
    lines = [f"Keys: {', '.join(map(repr, keys[:_MAX_KEYS]))}{more}"]
    for place, at in sorted(by_stack.items(), key=lambda each: -len(each[1]))[:_MAX_STACKS]:
        lines.append(f"{at[0]!r}{f' and {len(at) - 1} more are' if at[1:] else ' is'} at:")
        # The source lines are left out, because reading a file would give up the GIL.
        lines += [printable(f'  File "{file}", line {line}, in {name}') for file, line, name in place]
    return "\n".join(lines)


def _frames(work: RunningWork, by_thread: dict[int, FrameType]) -> Iterator[FrameType]:
    """Yield the frames from the outermost to the innermost."""
    coroutine: Any = work.task.get_coro() if work.task is not None else None
    if coroutine is None or work.occupies_loop:
        if (innermost := by_thread.get(work.thread)) is not None:
            yield from reversed([frame for frame, _ in traceback.walk_stack(innermost)])
        return
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        yield frame
        coroutine = coroutine.cr_await
