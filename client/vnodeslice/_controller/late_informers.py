"""Connects the informers that are added after start-up. One that fails harms only the code that reads it."""

import asyncio
from itertools import count
from random import Random

from vnodeslice import _clock
from vnodeslice._informer.factory import InformerFactory
from vnodeslice._informer.shared import SharedInformer
from vnodeslice._kube.discovery import Discovery, retry_once_ready
from vnodeslice._logging import RateLimitedWarning
from vnodeslice._membership.join_retry import fatal_error, retry_delay
from vnodeslice._membership.ticker import Ticker

_RETRY_REFUSED_SECONDS = 1.0


class LateInformers:
    def __init__(self, informers: InformerFactory, ticker: Ticker) -> None:
        self.discovery: Discovery | None = None  # This is set once start-up has connected its informers.
        self._informers = informers
        self._ticker = ticker

    def connect(self, informer: SharedInformer) -> None:
        """Begin to connect it, unless that is done or under way. A refused one is tried again on demand."""
        idle = informer.reflector is None and informer.connecting is None and not informer.closed
        due = _clock.now() >= informer.refused_at + _RETRY_REFUSED_SECONDS
        if idle and due and self.discovery is not None and not self._ticker.stopped:
            informer.connecting = self._ticker.spawn(self._connect(informer, self.discovery))

    async def _connect(self, informer: SharedInformer, discovery: Discovery) -> None:
        name, status, warning = informer.resource.name, informer.store.status, RateLimitedWarning()
        try:
            for failures in count(1):
                try:
                    await retry_once_ready(
                        discovery.transport, lambda: self._informers.connect(informer, discovery)
                    )
                except Exception as error:
                    fatal = fatal_error(error, starting=True)
                    if str(fatal or error) != (status.failure and status.failure.message):
                        warning.warn(f"Cannot watch {name}: {fatal or error}")
                    status.failed("connect", str(fatal or error), _clock.now(), refused=fatal is not None)
                    if fatal is not None:
                        informer.refused_at = _clock.now()
                        self._ticker.wake()
                        if not status.needed:  # Only a controller's informer is worth retrying unasked.
                            return
                    await asyncio.sleep(retry_delay(error, failures, Random()))
                else:
                    status.succeeded("connect")
                    return
        finally:
            informer.connecting = None
            self._ticker.wake()
