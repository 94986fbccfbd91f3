"""Estimates a request's work from what the cache holds, and from the watches that are open."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from vnodeslice_server.endpoints import read_options
from vnodeslice_server.endpoints.request_context import Call
from vnodeslice_server.filters.audit import WRITES
from vnodeslice_server.flowcontrol.work_estimate import ONE_SEAT, WorkEstimate, estimate_list, estimate_write
from vnodeslice_server.machinery.errors import StatusError
from vnodeslice_server.storage.cache import CacheView
from vnodeslice_server.storage.records import prefix_end


class WorkEstimator:
    def __init__(self, cache: CacheView) -> None:
        self._collections = {collection.kind.plural: collection for collection in cache}
        self._watches: Counter[tuple[str, str, str]] = Counter()

    def estimate(self, call: Call, max_seats: int) -> WorkEstimate:
        info = call.info
        if info.resource not in self._collections:
            return estimate_write(call.write_bytes, 0, max_seats)
        if info.verb in ("list", "watch", "deletecollection"):
            try:
                return estimate_list(self._bytes_read(call), max_seats)
            except StatusError:
                return ONE_SEAT  # The endpoint rejects the request after it has been authorized.
        if info.verb in WRITES:
            scopes = {(namespace, name) for namespace in ("", info.namespace) for name in ("", info.name)}
            watchers = sum(self._watches[info.resource, *each] for each in scopes)
            return estimate_write(call.write_bytes, watchers, max_seats)
        return ONE_SEAT

    @contextmanager
    def watching(self, call: Call) -> Iterator[None]:
        key = (call.info.resource, call.info.namespace, call.info.name)
        # A member's watch on its own slices is not counted: it is indexed, and a write reaches two at most.
        counted = int(not call.query.get("fieldSelector", "").startswith("member="))
        self._watches[key] += counted
        try:
            yield
        finally:
            self._watches[key] -= counted
            if not self._watches[key]:
                del self._watches[key]

    def _bytes_read(self, call: Call) -> int:
        """Count the objects that a selector must examine, as well as those that are sent."""
        collection, limit = self._collections[call.info.resource], 0
        if call.info.verb != "watch":
            limit = read_options.list_options(call.query).limit
        elif "sendInitialEvents" not in call.query and call.query.get("resourceVersion", "0") not in (
            "",
            "0",
        ):
            return 0  # Most watches resume from a resourceVersion, and list nothing.
        elif not read_options.watch_options(call.query).with_state:
            return 0
        selection = read_options.selection(collection.kind, call.info.namespace, call.query)
        if selection.namespace and (term := selection.index_term()):
            field, value = term
            count = (
                1 if field == "metadata.name" else len(collection.indexed(field, selection.namespace, value))
            )
        else:
            prefix = collection.kind.prefix(selection.namespace)
            count = collection.items.count(prefix, prefix_end(prefix))
        if limit and not selection.filtered:
            count = min(count, limit)
        return count * collection.mean_bytes(selection.namespace)
