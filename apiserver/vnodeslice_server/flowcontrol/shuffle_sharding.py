"""Shuffle sharding: each flow may use a small hand of a level's queues, and few flows share a whole hand."""

import hashlib


def flow_hash(schema: str, distinguisher: str) -> int:
    digest = hashlib.sha256(f"{schema}\0{distinguisher}".encode(errors="replace")).digest()
    return int.from_bytes(digest[:8], "little")


def deal(entropy: int, queues: int, hand_size: int) -> list[int]:
    """Distinct queues. Each digit, in the bases `queues`, `queues` - 1 and so on, picks among those left."""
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
