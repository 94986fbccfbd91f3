"""Chooses the Retry-After of the requests that a priority level rejects."""

_MAX_SECONDS = 32
_SUSTAINED_PER_SECOND = 3


class RetryAfter:
    """The delay doubles while rejections continue, and falls by one second after each quiet interval."""

    def __init__(self, now: float) -> None:
        self._seconds = 1
        self._since = now
        self._rejections = 0

    def record_rejection(self, now: float) -> int:
        while now >= self._since + self._seconds:
            self._since += self._seconds
            if self._rejections >= _SUSTAINED_PER_SECOND * self._seconds:
                self._seconds = min(2 * self._seconds, _MAX_SECONDS)
            elif self._seconds == 1:
                self._since = now
            elif self._rejections < self._seconds:
                self._seconds -= 1
            self._rejections = 0
        self._rejections += 1
        return self._seconds
