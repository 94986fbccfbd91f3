"""Runs a credential plugin's process, and ends it when nobody waits for its answer any more."""

import atexit
import contextlib
import logging
import os
import selectors
import signal
import subprocess
import termios
import time
from collections.abc import Callable
from pathlib import Path

from vnodeslice._kube.errors import ConfigurationError

log = logging.getLogger("vnodeslice")

_POLL_SECONDS = 0.1
_QUIET_SECONDS = 5.0
_GRACE_SECONDS = 1.0
_MAX_OUTPUT_BYTES = 4 << 20


class Cancelled(Exception):
    """The caller stopped waiting for the plugin, which has been ended."""


def run(
    executable: str,
    args: list[str],
    env: dict[str, str],
    *,
    interactive: bool,
    timeout: float,
    cancelled: Callable[[], bool],
) -> bytes:
    """Return the plugin's stdout. As under kubectl, it shares this process's stderr and process group."""
    name = f"the credential plugin {args[0]!r}"
    terminal = termios.tcgetattr(0) if interactive else None
    stdin = None if interactive else subprocess.DEVNULL
    try:
        process = subprocess.Popen(args, executable=executable, env=env, stdin=stdin, stdout=subprocess.PIPE)
    except (OSError, ValueError) as error:
        raise ConfigurationError(f"cannot run {name}: {getattr(error, 'strerror', error)}") from None

    def end() -> None:
        if process.poll() is None:
            _end(process)
            with contextlib.suppress(termios.error):
                if terminal and termios.tcgetattr(0) != terminal:  # A password prompt turns the echo off.
                    termios.tcsetattr(0, termios.TCSANOW, terminal)

    atexit.register(end)  # A daemon thread does not reach its `finally` when the program exits.
    with process:
        try:
            output = _wait(process, name, timeout, cancelled, quiet=interactive)
        finally:
            end()
            atexit.unregister(end)
    if code := process.returncode:
        outcome = f"exited with status {code}" if code > 0 else f"was ended by signal {-code}"
        raise ConfigurationError(f"{name} {outcome}; its own messages are on stderr")
    return output


def _wait(
    process: subprocess.Popen[bytes], name: str, timeout: float, cancelled: Callable[[], bool], *, quiet: bool
) -> bytes:
    assert process.stdout is not None
    started, output = time.monotonic(), bytearray()
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        while not cancelled():
            exited = process.poll() is not None
            if not selector.get_map():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    exited = process.wait(_POLL_SECONDS) is not None
            elif selector.select(0 if exited else _POLL_SECONDS):
                if not (chunk := os.read(process.stdout.fileno(), 1 << 16)):
                    selector.unregister(process.stdout)
                output += chunk
                exited = False  # There may be more to read.
            # Ctrl-C reaches the plugin before the caller has heard of it.
            if exited and process.returncode:
                time.sleep(_POLL_SECONDS)
            if exited and not cancelled():
                return bytes(output)
            waited = time.monotonic() - started
            if len(output) > _MAX_OUTPUT_BYTES:
                raise ConfigurationError(f"{name} wrote more than {_MAX_OUTPUT_BYTES >> 20} MiB to stdout")
            if waited > timeout:
                raise ConfigurationError(f"{name} gave no answer within {timeout:g} s, and was ended")
            if waited > _QUIET_SECONDS and not quiet:
                log.warning("Waiting for %s, which may need someone to sign in", name)
                quiet = True
    raise Cancelled


def _end(process: subprocess.Popen[bytes]) -> None:
    """End the plugin and its descendants, as many plugins are scripts around another program."""
    descendants = _descendants(process.pid)
    for number in (signal.SIGTERM, signal.SIGKILL):
        process.send_signal(number)
        for pid in descendants:
            with contextlib.suppress(OSError):
                os.kill(pid, number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)


def _descendants(pid: int) -> list[int]:
    """Without Linux's /proc, this finds none."""
    children: dict[int, list[int]] = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            parent = int((folder / "stat").read_bytes().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(folder.name))
    found = children.pop(pid, [])
    for each in found:
        found += children.pop(each, [])
    return found
