"""The loggers of running work, the default format, and a warning that must not flood the log."""

import logging
import math
from collections.abc import MutableMapping
from typing import Any

from vnodeslice import _clock
from vnodeslice._kube.errors import printable

LIBRARY_LOGGER = logging.getLogger("vnodeslice")
HANDLER_LOGGER = logging.getLogger("vnodeslice.handler")

_REPEAT_SAME_SECONDS = 30.0
_REPEAT_CHANGED_SECONDS = 1.0


class WorkLogger(logging.LoggerAdapter[logging.Logger]):
    """It adds the fields `controller`, `key` and `token` to those that a call passes in `extra`."""

    def __init__(self, logger: logging.Logger, controller: str, key: str, token: int) -> None:
        super().__init__(logger, {"controller": controller, "key": key, "token": token})

    def process(self, msg: Any, kwargs: MutableMapping[str, Any]) -> tuple[Any, MutableMapping[str, Any]]:
        return msg, {**kwargs, "extra": {**(self.extra or {}), **(kwargs.get("extra") or {})}}


class _Formatter(logging.Formatter):
    """Our records can hold text from objects. Indenting further lines keeps it from forging a record."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        if record.name == HANDLER_LOGGER.name and hasattr(record, "key"):
            record.message = f"{record.key!r}: {record.message}"
        return super().formatMessage(record)

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        ours = record.name in (LIBRARY_LOGGER.name, HANDLER_LOGGER.name)
        return "\n  ".join(map(printable, text.split("\n"))) if ours else text


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])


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
