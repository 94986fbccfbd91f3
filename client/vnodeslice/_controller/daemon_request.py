"""The Request that a daemon is given. Its object follows the cache, since a daemon outlives many versions."""

from typing import Any

from vnodeslice._controller.objects import version_of
from vnodeslice._controller.request import BlockingRequest, Request
from vnodeslice._informer.plain import copy_of
from vnodeslice._informer.resource import Object


class DaemonRequest(Request):
    """A write is based on the version that the daemon last read, or on the newest if it has read none."""

    _has_read = False

    @property
    def object(self) -> Object | None:
        self._catch_up()
        self._has_read = True
        return copy_of(self._stored)

    def _target(self, of: Any) -> Object:
        if of is None and not self._has_read:
            self._catch_up()
        return super()._target(of)

    def _show(self, written: Object) -> None:
        """The next read of `object` shows it."""

    def _catch_up(self) -> None:
        if (known := self._latest or self._stored) is not None:
            if (newer := self._reader.newer_own(version_of(known))) is not None:
                self._latest = None
            self._stored, self._status_written = newer or known, {}


class BlockingDaemonRequest(DaemonRequest, BlockingRequest):
    """The Request of a daemon that is a plain `def`."""
