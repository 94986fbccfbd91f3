"""A warning about a lasting problem, which must not flood the log."""

import logging
import math

from vnodeslice import _clock

log = logging.getLogger("vnodeslice")

_REPEAT_SAME_SECONDS = 30.0
_REPEAT_CHANGED_SECONDS = 1.0


class RateLimitedWarning:
    """The problem is logged when it begins, changes or ends, and every 30 s in between."""

    def __init__(self) -> None:
        self.text = ""
        self._logged_at = -math.inf

    def warn(self, text: str) -> None:
        now = _clock.now()
        if now - self._logged_at >= (_REPEAT_SAME_SECONDS if text == self.text else _REPEAT_CHANGED_SECONDS):
            log.warning("%s", text)
            self._logged_at = now
        self.text = text

    def clear(self, recovery_message: str = "") -> None:
        if self.text and recovery_message:
            log.info("%s", recovery_message)
        self.text = ""
        self._logged_at = -math.inf
