"""Starts the watches behind `watch=True` when a read first needs them, and ends those that no key needs."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from typing import cast

from vnodeslice import _clock
from vnodeslice._controller.late_informers import LateInformers
from vnodeslice._informer.dependency_watch import DependencyWatch
from vnodeslice._informer.factory import InformerFactory
from vnodeslice._informer.resource import Resource
from vnodeslice._informer.shared import SharedInformer, missing_to_watch
from vnodeslice._kube.discovery import ApiResource, Discovery
from vnodeslice._kube.errors import ConfigurationError, Unreachable
from vnodeslice._membership.health import GRACE_SECONDS
from vnodeslice._membership.ticker import Ticker

IDLE_SECONDS = 60.0
_START_SECONDS = 20.0


class DependencyWatches:
    def __init__(
        self, informers: InformerFactory, late: LateInformers, ticker: Ticker, *, all_namespaces: bool
    ) -> None:
        self._watches = informers.dependency_watches
        self._late = late
        self._ticker = ticker
        self._all_namespaces = all_namespaces

    def in_use(self) -> Iterator[DependencyWatch]:
        return (store for store in map(_store, self._watches.values()) if store.dependents)

    async def open(self, discovery: Discovery, api: ApiResource, namespace: str) -> DependencyWatch:
        """Return a watch that covers the namespace and has a position."""
        name = f"{api.api_version}/{api.plural}"
        scope = await self._scope(discovery, api, name, namespace)
        if (informer := self._watches.get((name, scope))) is None:
            resource = Resource(name, metadata_only=True)
            informer = SharedInformer(resource, scope, False, "", store=DependencyWatch(name))
            informer.store.status.needed = False  # Once refused, it is tried again only for another read.
            self._watches[name, scope] = informer
        store = _store(informer)
        store.used_at = _clock.now()
        if store.position is None:
            self._late.connect(informer)
            with suppress(TimeoutError):
                async with asyncio.timeout(_START_SECONDS):
                    await self._ticker.until(
                        lambda: store.position is not None or (informer.refusal and not informer.connecting)
                    )
        # A restarting kube-apiserver refuses requests for a moment, and the watch then resumes.
        patience = 0.0 if store.position is None else GRACE_SECONDS
        if informer.has_been_refused_since(_clock.now() - patience):
            raise ConfigurationError(informer.refusal)
        if store.position is None:
            failure = store.status.failure
            raise Unreachable(f"cannot watch {name}: {failure.message if failure else 'no answer has come'}")
        store.status.needed = True
        return store

    def close_idle(self, now: float) -> None:
        for key, informer in list(self._watches.items()):
            store = _store(informer)
            if store.dependents:
                store.used_at = now
            elif now - store.used_at > IDLE_SECONDS:
                self._watches.pop(key).stop()

    async def _scope(self, discovery: Discovery, api: ApiResource, name: str, namespace: str) -> str:
        """A member that works in all namespaces uses one watch for them all, if its account may."""
        for scope in ("", namespace):
            informer = self._watches.get((name, scope))
            if informer is not None and informer.reflector is not None and not informer.refusal:
                return scope
        if namespace and self._all_namespaces and not await missing_to_watch(discovery, api, ""):
            return ""
        return namespace


def _store(informer: SharedInformer) -> DependencyWatch:
    return cast(DependencyWatch, informer.store)
