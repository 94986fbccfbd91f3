"""All shared informers of one member."""

import asyncio
import math
from collections.abc import Callable, Iterator

from vnodeslice._api.hashing import ShardBy
from vnodeslice._informer.reflector import Reflector
from vnodeslice._informer.shared import SharedInformer
from vnodeslice._kube.discovery import Discovery
from vnodeslice._kube.errors import ConfigurationError


class InformerFactory:
    def __init__(self, shard_by: Callable[[], ShardBy], wake: Callable[[], None]) -> None:
        self.dependency_watches: dict[tuple[str, str], SharedInformer] = {}
        """These cache nothing. Their keys are a resource's name and a namespace."""
        self.on_redundant: Callable[[SharedInformer], None] = self.remove
        self._informers: list[SharedInformer] = []
        self._shard_by = shard_by
        self._wake = wake

    def __iter__(self) -> Iterator[SharedInformer]:
        return iter(self._informers)

    def add(self, informer: SharedInformer) -> None:
        self._informers.append(informer)

    def remove(self, informer: SharedInformer) -> None:
        # A handler's thread may be iterating over the old list.
        self._informers = [each for each in self if each is not informer]
        informer.stop()

    def catching_up(self, now: float) -> bool:
        """Whether some list or barrier is making progress, and so should have priority over reconciles."""
        return any(each.store.behind and each.store.status.is_active(now) for each in self)

    @property
    def listing_in_full(self) -> bool:
        return any(each.store.has_cold_ranges for each in self)

    @property
    def cpu_seconds(self) -> float:
        return sum(each.store.status.cpu_seconds for each in self)

    def reflectors(self) -> list[Reflector]:
        informers = (*self, *self.dependency_watches.values())
        return [informer.reflector for informer in informers if informer.reflector is not None]

    async def connect(self, informer: SharedInformer, discovery: Discovery) -> None:
        await informer.connect(discovery, self._shard_by, self._wake, self._relist_children)
        if informer.redundant:
            self.on_redundant(informer)
        self._wake()

    async def connect_all(self, discovery: Discovery) -> None:
        """Report the errors of all informers together, so that the user needs only one restart."""
        errors: dict[str, None] = {}
        tried: list[SharedInformer] = []
        # Informers may be added and closed while this waits.
        while informer := next((each for each in self if not each.reflector and each not in tried), None):
            tried.append(informer)
            try:
                await self.connect(informer, discovery)
            except ConfigurationError as error:
                errors[str(error).rstrip(".")] = None
        if errors:
            raise ConfigurationError(". Also, ".join(errors))

    def sync(self, now: float) -> float:
        """Start and cancel the informers' requests, and return when to do that again."""
        reflectors = self.reflectors()
        for reflector in reflectors:
            reflector.sync(now)
        return min((reflector.store.wake_at() for reflector in reflectors), default=math.inf)

    async def close(self) -> None:
        await asyncio.gather(*(reflector.close() for reflector in self.reflectors()))

    def _relist_children(self, owner: str) -> None:
        """Children are placed by their owner's kind and scope, and those have changed."""
        for informer in self:
            if informer.owner == owner:
                informer.store.gap()
        self._wake()
