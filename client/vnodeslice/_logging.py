"""The loggers of running work, the default format, and a warning that must not flood the log."""

import logging
import math
from collections.abc import MutableMapping
from typing import Any

from vnodeslice import _clock
from vnodeslice._log_records import EscapingFormatter, RecordFilter
from vnodeslice._log_streams import queue_log_streams

LIBRARY_LOGGER = logging.getLogger("vnodeslice")
HANDLER_LOGGER = logging.getLogger("vnodeslice.handler")
LIBRARY_LOGGER.addFilter(RecordFilter())
HANDLER_LOGGER.addFilter(RecordFilter())

_LAYOUT = "%(asctime)s %(levelname)s %(message)s"
_CHECK_HANDLERS_SECONDS = 1.0
_REPEAT_SAME_SECONDS = 30.0
_REPEAT_CHANGED_SECONDS = 1.0


class WorkLogger(logging.LoggerAdapter[logging.Logger]):
    """It adds the fields `controller`, `key` and `token` to those that a call passes in `extra`."""

    def __init__(self, logger: logging.Logger, controller: str, key: str, token: int) -> None:
        super().__init__(logger, {"controller": controller, "key": key, "token": token})

    def process(self, msg: Any, kwargs: MutableMapping[str, Any]) -> tuple[Any, MutableMapping[str, Any]]:
        return msg, {**kwargs, "extra": {**(self.extra or {}), **(kwargs.get("extra") or {})}}


class _Formatter(EscapingFormatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        if record.name == HANDLER_LOGGER.name and hasattr(record, "key"):
            record.message = f"{record.key!r}: {record.message}"
        return super().formatMessage(record)


def log_to_stderr(level: int | str = logging.INFO, layout: str = _LAYOUT) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(layout))
    handler.addFilter(RecordFilter())  # This is for the records of other loggers, such as asyncio's.
    logging.basicConfig(level=level, handlers=[handler])
    queue_log_streams()


class LogStreams:
    """A ticker's step that also queues the handlers which are added while a member runs."""

    def __init__(self) -> None:
        self._checked_at = -math.inf

    def queue(self, now: float) -> None:
        if now - self._checked_at >= _CHECK_HANDLERS_SECONDS:
            self._checked_at = now
            queue_log_streams()


class RateLimitedWarning:
    """The problem is logged when it begins, changes or ends, and every 30 s in between."""

    def __init__(self) -> None:
        self.text = ""
        self._logged_at = -math.inf

    def warn(self, text: str) -> None:
        now = _clock.now()
        if now - self._logged_at >= (_REPEAT_SAME_SECONDS if text == self.text else _REPEAT_CHANGED_SECONDS):
            LIBRARY_LOGGER.warning("%s", text)
            self._logged_at = now
        self.text = text

    def clear(self, recovery_message: str = "") -> None:
        if self.text and recovery_message:
            LIBRARY_LOGGER.info("%s", recovery_message)
        self.text = ""
        self._logged_at = -math.inf
