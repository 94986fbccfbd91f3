"""Reserves free ports, which stay reserved while their process restarts.

Ports are allocated in blocks, below the kernel's ephemeral range. The process that listens on the first port
of a block owns the whole block. In a running sandbox, that process is the balancer.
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
    """Retry, because an exiting process can release its lock file before it releases its port."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return listen(port)
        except OSError as error:
            if time.monotonic() >= deadline:
                raise ToolError(f"cannot listen on port {port} again: {error}") from None
        time.sleep(0.02)


def claim_block() -> socket.socket:
    """Return a socket that listens on the first port of an unused block."""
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
