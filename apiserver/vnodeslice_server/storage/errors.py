"""The errors of the storage layer, and the API Status that each one becomes."""

from vnodeslice_server.machinery import errors
from vnodeslice_server.machinery.errors import StatusError


class StorageError(Exception):
    def as_status(self) -> StatusError:
        return errors.internal(str(self))


class Unavailable(StorageError):
    """etcd did not answer, or this replica's cache is behind it. A write may still have been applied."""

    def as_status(self) -> StatusError:
        return errors.unavailable(f"storage is unavailable: {self}")


class OutOfSpace(StorageError):
    def __init__(self) -> None:
        super().__init__(
            "vnodeslice's etcd is out of space (NOSPACE), so nothing can be written: "
            "compact and defragment it, then run `etcdctl alarm disarm`"
        )


class ValueTooLarge(StorageError):
    def as_status(self) -> StatusError:
        return errors.too_large("etcd refuses an object of this size")


class LeaseExpired(Unavailable):
    def __init__(self) -> None:
        super().__init__("the lease ran out before its key was written")


class TooOld(StorageError):
    """The revision is no longer in the cache's history, or etcd has compacted it."""

    def __init__(self, revision: int, oldest: int | None = None) -> None:
        super().__init__(
            "The resourceVersion for the provided list is too old."
            if oldest is None
            else f"too old resource version: {revision} ({oldest})"
        )

    def as_status(self) -> StatusError:
        return errors.expired(str(self))


class TooNew(StorageError):
    def __init__(self, revision: int, current: int) -> None:
        super().__init__(f"Too large resource version: {revision}, current: {current}")

    def as_status(self) -> StatusError:
        cause = {"reason": "ResourceVersionTooLarge", "message": "Too large resource version"}
        return StatusError(504, "Timeout", f"Timeout: {self}", {"causes": [cause], "retryAfterSeconds": 1})


class OutOfSync(StorageError):
    """This replica cannot reach etcd, so a watch that it served would deliver nothing."""

    def as_status(self) -> StatusError:
        return errors.too_many_requests("storage is (re)initializing", 1)


class UnknownFormat(StorageError):
    """The stored data has a format that this release does not know."""
