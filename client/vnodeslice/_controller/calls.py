"""Methods that are awaited in an `async def`, and that block in a plain `def`, which runs on a thread."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Collection, Coroutine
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
        coroutine = method(self, *args, **kwargs)
        result = self._backend.run_on_loop(coroutine)
        if result is coroutine:
            self._unawaited.add(coroutine)
        return result

    return cast(AsyncOrBlocking[P, T], call)


class UnawaitedWrites:
    def __init__(self) -> None:
        self._calls: list[Call[Any]] = []
        self._prune_at = _FIRST_PRUNING

    def add(self, call: Call[Any]) -> None:
        self._calls.append(call)
        if len(self._calls) >= self._prune_at:
            self._prune()

    def check(self) -> None:
        """Call this when the work has returned."""
        self._prune()
        calls, self._calls = self._calls, []
        names = ", ".join(dict.fromkeys(f"{cast(Any, call).__name__}()" for call in calls))
        for call in calls:
            call.close()
        if calls:
            raise RuntimeError(f"{names} was never awaited, so nothing was written; put `await` before it")

    def _prune(self) -> None:
        self._calls = [c for c in self._calls if inspect.getcoroutinestate(c) == inspect.CORO_CREATED]
        self._prune_at = max(_FIRST_PRUNING, 2 * len(self._calls))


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
