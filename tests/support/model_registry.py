"""The registry's own decisions for a create and a delete, as writes for a model of etcd."""

from vnodeslice_server.registry import lifecycle
from vnodeslice_server.registry.strategy import Caller
from vnodeslice_server.storage.records import GuardedWrite

CALLER = Caller("user")
STAMP = "2026-01-01T00:00:00Z"


def create_write(strategy, obj, uid, store):
    """Raises a StatusError if the object is refused. The store's `get` and `grant` must not suspend."""
    admission = strategy.admit(lifecycle.created(strategy, obj, uid, STAMP), CALLER, store)
    try:
        admission.send(None)
    except StopIteration as admitted:
        obj, guards, lease = admitted.value
        return GuardedWrite(strategy.stored.key_of(obj), obj, 0, guards, lease)
    raise AssertionError("the admission suspended, but there is no event loop")


def delete_write(strategy, entry):
    return entry.replaced_by(lifecycle.deleted(strategy, entry.obj, lifecycle.DeleteOptions(), STAMP))
