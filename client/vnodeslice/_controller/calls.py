"""Methods that are awaited in an `async def`, and that block in a plain `def`, which runs on a thread."""

import asyncio
import functools
import inspect
import weakref
from collections.abc import Callable, Collection, Coroutine, Iterable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, cast, overload

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Call = Coroutine[Any, Any, T]

_FIRST_PRUNING = 64


class Blocking(Protocol):
    """A type checker takes the calls of a class with this mark to block."""

    _blocks: bool


class AsyncOrBlocking(Protocol[P, T_co]):
    @overload
    def __get__(self, held: Blocking, owner: Any, /) -> Callable[P, T_co]: ...
    @overload
    def __get__(self, held: object, owner: Any, /) -> Callable[P, Call[T_co]]: ...


def async_or_blocking(method: Callable[Concatenate[Any, P], Call[T]]) -> AsyncOrBlocking[P, T]:
    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return self._backend.run_on_loop(method(self, *args, **kwargs))

    return cast(AsyncOrBlocking[P, T], call)


def gated_write(method: Callable[Concatenate[Any, P], Call[T]]) -> AsyncOrBlocking[P, T]:
    """Like `async_or_blocking`, but a call that is never awaited fails the work."""

    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        if self._read_nothing and any(each is None for each in (*args[:1], kwargs.get("of", ...))):
            raise ValueError(
                f"{method.__name__}() was given None after a read had found nothing. Check that read's "
                "result, or leave the argument out to write to the request's own object"
            )
        return self._run(method(self, *args, **kwargs))

    return cast(AsyncOrBlocking[P, T], call)


class UnawaitedCalls:
    """The reads and writes that were handed out on the event loop, and have not begun."""

    def __init__(self) -> None:
        self._calls: list[Call[Any]] = []
        self._prune_at = _FIRST_PRUNING

    def add(self, call: Call[Any]) -> None:
        try:
            self.check_latest()
        except RuntimeError:
            call.close()
            raise
        self._calls.append(call)
        if len(self._calls) >= self._prune_at:
            self._prune()

    def check_latest(self) -> None:
        """Raise if nobody can await the latest call any more. A daemon would never get to `check`."""
        if self._calls and _has_not_begun(self._calls[-1]):
            name, reference = _name(self._calls[-1]), weakref.ref(self._calls.pop())
            if (call := reference()) is None:
                raise _never_awaited([name])
            self._calls.append(call)

    def check(self) -> None:
        """Call this when the work has returned."""
        if not self._calls:
            return
        self._prune()
        calls, self._calls = self._calls, []
        for call in calls:
            call.close()
        if calls:
            raise _never_awaited(map(_name, calls))

    def _prune(self) -> None:
        self._calls = list(filter(_has_not_begun, self._calls))
        self._prune_at = max(_FIRST_PRUNING, 2 * len(self._calls))


def _has_not_begun(call: Call[Any]) -> bool:
    return inspect.getcoroutinestate(call) == inspect.CORO_CREATED


def _name(call: Any) -> str:
    return f"{call.__name__}()"


def _never_awaited(names: Iterable[str]) -> RuntimeError:
    return RuntimeError(f"{', '.join(dict.fromkeys(names))} was never awaited; put `await` before it")


async def wait_uninterrupted(futures: Collection[asyncio.Future[Any]]) -> None:
    """Wait until all futures are done. A cancellation in the meantime is raised only after that."""
    cancelled = None
    while pending := [future for future in futures if not future.done()]:
        try:
            await asyncio.wait(pending)
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled is not None:
        raise cancelled
