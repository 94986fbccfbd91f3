"""How long a level tells the requests that it refuses to stay away."""

_MAX_SECONDS = 32
_SUSTAINED_PER_SECOND = 3


class RetryAfter:
    """It doubles while refusals keep coming, and falls by a second for each quiet wait."""

    def __init__(self, now: float) -> None:
        self._seconds = 1
        self._since = now
        self._refusals = 0

    def refuse(self, now: float) -> int:
        while now >= self._since + self._seconds:
            self._since += self._seconds
            if self._refusals >= _SUSTAINED_PER_SECOND * self._seconds:
                self._seconds = min(2 * self._seconds, _MAX_SECONDS)
            elif self._seconds == 1:
                self._since = now
            elif self._refusals < self._seconds:
                self._seconds -= 1
            self._refusals = 0
        self._refusals += 1
        return self._seconds
