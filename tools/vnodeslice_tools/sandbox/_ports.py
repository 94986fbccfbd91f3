"""Free ports that stay free, also while their process is being restarted.

Ports come in blocks, below the range that the kernel gives to outgoing connections. Whoever listens on a
block's first port holds the whole block; in a running sandbox that is the balancer.
"""

import random
import socket
import time

from vnodeslice_tools.errors import ToolError

HOST = "127.0.0.1"
BLOCK_SIZE = 50
_BLOCKS = range(20_000, 30_000, BLOCK_SIZE)


def listen(port: int) -> socket.socket:
    return socket.create_server((HOST, port), backlog=4096)


def listen_again(port: int, seconds: float = 10.0) -> socket.socket:
    """A process that is ending can give up its lock, and so count as ended, before it gives up its port."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return listen(port)
        except OSError as error:
            if time.monotonic() >= deadline:
                raise ToolError(f"cannot listen on port {port} again: {error}") from None
        time.sleep(0.02)


def claim_block() -> socket.socket:
    """A socket that listens on the first port of an unused block."""
    for first in random.SystemRandom().sample(_BLOCKS, len(_BLOCKS)):
        try:
            claim = listen(first)
        except OSError:
            continue
        try:
            for port in range(first + 1, first + BLOCK_SIZE):
                listen(port).close()
        except OSError:
            claim.close()
        else:
            return claim
    raise ToolError(f"no {BLOCK_SIZE} ports in a row are free between {_BLOCKS.start} and {_BLOCKS.stop}")
