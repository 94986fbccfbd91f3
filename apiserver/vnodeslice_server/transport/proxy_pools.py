"""Notices that kube-apiserver opens connections only to discard them. It is told the time, and does no I/O.

kube-apiserver dials for every request that finds no idle connection, and keeps only 25 idle ones. So when
requests queue up, most of them cost a TLS handshake, which makes the queue longer still. A waiting request
takes whichever connection is free first. So its own handshake can wait, as long as there are enough others.
"""

import math
from dataclasses import dataclass

_PACED_SECONDS = 5.0
_DISCARDS_TO_PACE = 10
_ENOUGH_CONNECTIONS = 8
_JUST_IDLE_SECONDS = 1.0


@dataclass
class _Pool:
    connections: int = 0
    discards: int = 0
    discarded_at: float = -math.inf


class ProxyPools:
    """A pool is the connections from one address that are idle or carry a heartbeat, and so are soon free."""

    def __init__(self) -> None:
        self._pools: dict[str, _Pool] = {}

    def add(self, address: str) -> None:
        self._pools.setdefault(address, _Pool()).connections += 1

    def remove(self, address: str) -> None:
        self._pools[address].connections -= 1
        if not self._pools[address].connections:
            del self._pools[address]

    def closed_by_client(self, address: str, idle_since: float, now: float) -> None:
        if (pool := self._pools.get(address)) and now - idle_since < _JUST_IDLE_SECONDS:
            pool.discards = pool.discards + 1 if now < pool.discarded_at + _PACED_SECONDS else 1
            pool.discarded_at = now

    def is_paced(self, address: str, now: float) -> bool:
        pool = self._pools.get(address)
        if pool is None or pool.connections < _ENOUGH_CONNECTIONS:
            return False
        return pool.discards >= _DISCARDS_TO_PACE and now < pool.discarded_at + _PACED_SECONDS
