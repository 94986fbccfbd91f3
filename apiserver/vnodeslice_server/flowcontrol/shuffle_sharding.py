"""Shuffle sharding. Each flow is dealt a small hand of queues, so that few flows share all their queues."""

import hashlib
from functools import lru_cache


@lru_cache(maxsize=1_024)
def flow_hash(schema: str, distinguisher: str) -> int:
    digest = hashlib.sha256(f"{schema}\0{distinguisher}".encode(errors="replace")).digest()
    return int.from_bytes(digest[:8], "little")


@lru_cache(maxsize=1_024)
def deal(entropy: int, queues: int, hand_size: int) -> list[int]:
    """Return `hand_size` distinct queue indexes.

    The entropy is read as digits in the bases `queues`, `queues` - 1 and so on. Each digit picks one of the
    queues that are left.
    """
    digits: list[int] = []
    hand = []
    for base in range(queues, queues - hand_size, -1):
        entropy, digit = divmod(entropy, base)
        card = digit
        for earlier in reversed(digits):
            card += card >= earlier
        digits.append(digit)
        hand.append(card)
    return hand
