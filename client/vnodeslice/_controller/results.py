"""What a reconcile function may return or raise, and the predicate that most controllers need."""

from dataclasses import dataclass

from vnodeslice._arguments import check_seconds
from vnodeslice._informer.resource import Object
from vnodeslice._kube.errors import VnodesliceError


@dataclass(frozen=True)
class Requeue:
    """Return this to reconcile the key again after so many seconds, or sooner if something changes."""

    after: float = 0.0

    def __post_init__(self) -> None:
        check_seconds("after", self.after, zero=True)


class PermanentError(VnodesliceError):
    """Raise this when no retry can help. The key is next reconciled when it changes, or at its resync."""


class AlreadyOwned(VnodesliceError):
    """The child to apply has another controller owner or, with `adopt=False`, exists and has none."""

    def __init__(self, *args: object, owner: Object | None = None) -> None:
        super().__init__(*args)
        self.owner = owner
        """The child's controller reference, if it has one."""


def generation_changed(old: Object | None, new: Object | None) -> bool:
    """A predicate that ignores changes to the status, labels and annotations.

    It is true at first sight, on deletion, when a finalizer is removed, and for every change of a kind that
    has no generation.
    """
    if old is None or new is None:
        return True
    before, after = old["metadata"], new["metadata"]
    return (
        "generation" not in after
        or any(before.get(field) != after.get(field) for field in ("generation", "deletionTimestamp"))
        # `kubectl replace` drops finalizers and leaves the generation as it is.
        or not set(before.get("finalizers") or ()) <= set(after.get("finalizers") or ())
    )
