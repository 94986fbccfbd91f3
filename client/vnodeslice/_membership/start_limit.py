"""How many reconciles start in one turn of the event loop.

If a hundred handlers that compute all started in one turn, the member would read its watches only every few
seconds, and would notice a grant that late. Cheap handlers still start all at once.
"""

_SLOW_TURN_SECONDS = 0.02


class StartLimit:
    def __init__(self, workers: int) -> None:
        self.starting = 0  # So many reconciles have been given to the event loop, and have yet to begin.
        self._limit = 1
        self._workers = workers

    def reached(self, *, one_at_a_time: bool) -> bool:
        return self.starting >= (1 if one_at_a_time else self._limit)

    def began(self, waited: float) -> None:
        self.starting -= 1
        slow = waited > _SLOW_TURN_SECONDS
        self._limit = max(1, self._limit // 2) if slow else min(self._workers, self._limit + 1)
