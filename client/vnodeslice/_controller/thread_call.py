"""A call on a thread, which the event loop can await but cannot abandon."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, TypeVar

T = TypeVar("T")


class ThreadCall(asyncio.Future[T]):
    """It can be cancelled only while it waits for a thread.

    After that, a task that awaits it gets its cancellation when the call has returned. It is a member of
    `unfinished` until it is done. Without an executor, the event loop's own is used.
    """

    def __init__(
        self, call: Callable[[], T], executor: Executor | None, unfinished: "set[ThreadCall[Any]]"
    ) -> None:
        super().__init__()
        # The thread and a cancellation race for this lock, and the winner decides whether the call runs.
        self._claim = threading.Lock()
        self._unfinished = unfinished
        if executor is None:
            self.get_loop().run_in_executor(None, self._run, call)
        else:
            executor.submit(self._run, call)
        unfinished.add(self)

    def cancel(self, msg: Any = None) -> bool:
        if not self._claim.acquire(blocking=False):
            return False
        self._unfinished.discard(self)
        return super().cancel(msg)

    def _run(self, call: Callable[[], T]) -> None:
        if self._claim.acquire(blocking=False):
            try:
                result = call()
            except BaseException as error:
                self.get_loop().call_soon_threadsafe(self._end, self.set_exception, error)
            else:
                self.get_loop().call_soon_threadsafe(self._end, self.set_result, result)

    def _end(self, setter: Callable[[Any], None], outcome: object) -> None:
        self._unfinished.discard(self)
        setter(outcome)
