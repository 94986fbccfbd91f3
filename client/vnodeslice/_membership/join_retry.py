"""Which failures a joining member waits out, and how long it waits."""

import math
from random import Random

import msgspec

from vnodeslice._api.kinds import HeartbeatStatus
from vnodeslice._kube.backoff import backoff, retry_after
from vnodeslice._kube.errors import ApiError, ConfigurationError, Unreachable

_REFUSALS = {400: "refused", 401: "the credentials are refused", 403: "too little RBAC", 422: "refused"}
_TIMED_OUT_SECONDS = 5.0


class NotYet(Exception):
    """The member must wait before it can join. The message says what it waits for."""


def fatal_error(error: Exception, *, starting: bool) -> Exception | None:
    """Return the error to end the member with, or None if the request should be retried.

    A refusal is fatal only at start-up. Later it may be temporary, and the configuration has worked before.
    """
    if starting and isinstance(error, ApiError) and error.code in _REFUSALS:
        return ConfigurationError(f"{_REFUSALS[error.code]}: {error}")
    return None if isinstance(error, NotYet | ApiError | Unreachable | msgspec.DecodeError) else error


def waiting_message(error: Exception) -> str:
    return f"Waiting for {error}" if isinstance(error, NotYet) else f"Waiting for the API server: {error}"


def rejoin_delay(last_answer: HeartbeatStatus, lease_duration: float, rng: Random) -> float:
    """An outage costs all members their leases. The wanted interval tells how many they are."""
    return rng.uniform(0, min(lease_duration, last_answer.interval_milliseconds / 1000))


def retry_delay(error: Exception, failures: int, rng: Random) -> float:
    # A server that names a time has spread out those who wait, but only to the second.
    if _is_told_to_wait(error) and (seconds := retry_after(error, most=30.0)):
        return seconds * rng.uniform(1, 1.25) + rng.uniform(0, 0.5)
    return retry_after(error, most=30.0) + backoff(failures, rng, first=0.2, most=3.0)


class JoinAttempts:
    def __init__(self, rng: Random) -> None:
        self.ring_is_known = False
        """The Ring need not be read again to register, since a create names the Ring's uid."""
        self._rng = rng
        self._failures = 0
        self._sent_at = math.inf

    def sent(self, now: float) -> None:
        self._sent_at = now

    def succeeded(self) -> None:
        self._failures = 0

    def has_timed_out(self, error: Exception, now: float) -> bool:
        return isinstance(error, Unreachable) and now - self._sent_at >= _TIMED_OUT_SECONDS

    def failed(self, error: Exception, now: float) -> float:
        """Return how long to wait before the next attempt."""
        self.ring_is_known &= _is_told_to_wait(error)
        self._failures += 1
        if self.has_timed_out(error, now):
            # The server may be overloaded, and the next attempt costs it a TLS handshake.
            return backoff(self._failures, self._rng, first=4.0, most=16.0)
        return retry_delay(error, self._failures, self._rng)


def _is_told_to_wait(error: Exception) -> bool:
    return isinstance(error, ApiError) and error.code == 429
