"""A member that records its work and injects faults on command: `member.py IDENTITY FOLDER async|threaded`.

Each slice has a busy key and a quiet key. The busy key is reconciled back to back, so that any overlap shows
in the records. The quiet key is reconciled only when it changes, so that no later run can hide a lost event.
Handlers also append to the ledger, a file that stands for an external store with fencing token checks.
Commands arrive as lines on standard input, and the member notes in a file when it has carried one out.
"""

import asyncio
import contextlib
import ctypes
import json
import logging
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

from vnodeslice import Controller, NotOwned, Requeue
from vnodeslice_tools.fleet.records import Recorder, now

NAMESPACE = RING = "chaos"
PARTS = "chaos.test/v1/parts"
POISON = "poison-"  # An object whose name begins with this ends the process, with the status below.
POISON_STATUS = 99
# This is the default. With a shorter lease, a busy machine can keep a cancelled handler past its deadline.
LEASE_SECONDS = 10
_WORK_SECONDS = 0.6
_WRITE_PERIOD_SECONDS = 0.3


class _Reconcile:
    """One run of the handler, which is recorded from its start to its end."""

    def __init__(self, member, request):
        self._member, self._request = member, request
        version = int(request.object["metadata"]["resourceVersion"])
        self._number = member.recorder.began(request.key, request.token, version)
        self._began = now()
        self.busy = request.name.startswith("busy-")
        self.seconds = _WORK_SECONDS * random.uniform(0.7, 1.3) if self.busy else 0.02
        self.hang = member.take_hang() if self.busy else None

    def __enter__(self):
        self._append_to_ledger("write")
        return self

    def __exit__(self, kind, *_):
        self._member.recorder.ended(self._number, finished=kind is None)

    def misbehave(self):
        """Do the part of the handler that never yields: crash, compute, hold the GIL or fork, if told to."""
        member, request = self._member, self._request
        if request.name.startswith(POISON):
            os._exit(POISON_STATUS)
        for child in request.children(PARTS):
            member.note_once(f"child {child['metadata']['uid']}")
        if self.busy and member.compute_seconds:
            member.note_once("computing")
            began = time.thread_time()
            while time.thread_time() < began + member.compute_seconds:
                sum(range(1000))
        if self.hang == "gil":
            member.note("holding the GIL")
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # A signal would end the sleep.
            ctypes.PyDLL(None).sleep(3 * LEASE_SECONDS)  # Unlike CDLL, this keeps the GIL during a call.
        elif self.hang == "fork":
            member.note("forking")
            with multiprocessing.get_context("fork").Pool(2) as pool:
                pool.apply_async(time.sleep, [0.5])  # Only a worker that is still alive is sent SIGTERM.
                pool.apply(abs, [0])
            member.note("forked")
        elif self.hang:
            member.note(f"hanging {request.name}")

    def finish(self):
        """Write to the ledger without asking the gate, and return the patch to send if one is due."""
        self._append_to_ledger("write")
        member, was_delayed = self._member, now() - self._began > 5 * _WORK_SECONDS
        if self.busy and member.writing and (was_delayed or now() >= member.next_write):
            member.next_write = now() + _WRITE_PERIOD_SECONDS
            return {"data": {"writer": member.identity, "pass": str(self._number)}}
        return None

    @contextlib.contextmanager
    def gated(self):
        """Record a gated write. Pass the server's answer to the function that this yields."""
        began, recorder = now(), self._member.recorder
        try:
            yield lambda stored: recorder.wrote(
                self._number, began, int(stored["metadata"]["resourceVersion"])
            )
        except NotOwned:
            self._append_to_ledger("gate refused")
            raise

    def _append_to_ledger(self, what):
        entry = [what, self._request.key, self._member.identity, self._request.token]
        os.write(self._member.ledger, json.dumps(entry).encode() + b"\n")


class _Member:
    def __init__(self, identity, folder, threaded):
        self.identity = identity
        self.recorder = Recorder(folder / f"{identity}.jsonl")
        self.ledger = os.open(folder / "ledger", os.O_WRONLY | os.O_APPEND)
        self.writing = True
        self.next_write = 0.0
        self.compute_seconds = 0.0
        self._notes = os.open(folder / f"{identity}.notes", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._noted = set()
        self._hangs = []
        self._hanging = False
        self._cache_file = folder / f"{identity}.cache"
        self._controller = Controller(
            ring=RING,
            namespace=NAMESPACE,
            watch_namespace=NAMESPACE,
            resource="v1/configmaps",
            owns=[PARTS],
            reconcile=self._reconcile_on_thread if threaded else self._reconcile,
            identity=identity,
            workers=256,
        )
        self._informer = self._controller.member.informer("v1/configmaps")

    async def serve(self):
        threading.Thread(target=self._read_commands, args=[asyncio.get_running_loop()], daemon=True).start()
        await self._controller.serve()

    def note(self, text):
        os.write(self._notes, f"{text}\n".encode())

    def note_once(self, text):
        if text not in self._noted:
            self._noted.add(text)
            self.note(text)

    def take_hang(self):
        with contextlib.suppress(IndexError):
            return self._hangs.pop()

    async def _reconcile(self, request):
        if request.object is None:
            return None
        with _Reconcile(self, request) as run:
            run.misbehave()
            try:
                await asyncio.sleep(run.seconds)
                while run.hang and self._hanging:
                    with contextlib.suppress(*[asyncio.CancelledError] * (run.hang == "uncancellable")):
                        await asyncio.sleep(0.1)
                if run.hang:
                    self.note("hang is over")
            finally:  # A cancelled handler writes too, to test that the gate refuses the write.
                if patch := run.finish():
                    with run.gated() as wrote:
                        wrote(await request.patch(patch))
        return Requeue(after=0) if run.busy else None

    def _reconcile_on_thread(self, request):
        if request.object is None:
            return None
        with _Reconcile(self, request) as run:
            run.misbehave()
            time.sleep(run.seconds)
            while run.hang and self._hanging:
                if run.hang != "uncancellable":
                    request.check()
                time.sleep(0.1)
            if run.hang:
                self.note("hang is over")
            if patch := run.finish():
                with run.gated() as wrote:
                    wrote(request.patch(patch))
        return Requeue(after=0) if run.busy else None

    def _read_commands(self, loop):
        with open(0, "rb", buffering=0, closefd=False) as commands:
            for line in commands:
                match line.decode().split():
                    case ["block", seconds]:
                        loop.call_soon_threadsafe(time.sleep, float(seconds))
                    case ["hang", how]:
                        self._hanging, self._hangs = True, [how]
                    case ["fork"]:
                        self._hanging, self._hangs = False, ["fork"]
                    case ["compute", seconds]:
                        self._noted.discard("computing")
                        self.compute_seconds = float(seconds)
                    case ["report"]:
                        self.note(f"leaving {self._controller.member.leaving}")
                    case ["unhang"]:
                        self._hanging, self._hangs = False, []
                    case ["jump", seconds]:
                        _jump_wall_clock(float(seconds))
                    case ["writes", state]:
                        self.writing = state == "on"
                    case ["cache"]:
                        loop.call_soon_threadsafe(self._dump_cache)
        os._exit(1)  # Standard input has closed, so the chaos run is gone.

    def _dump_cache(self):
        versions = {
            f"{NAMESPACE}/{item['metadata']['name']}": int(item["metadata"]["resourceVersion"])
            for item in self._informer.list()
        }
        temporary = self._cache_file.with_suffix(".temporary")
        temporary.write_text(json.dumps(versions))
        temporary.replace(self._cache_file)


def _jump_wall_clock(seconds):
    """Offset the wall clock for all Python code. C libraries, such as OpenSSL, still see the true time."""
    import time_machine

    time_machine.travel(_STARTED_WALL + now() - _STARTED + seconds).start()


class _BlockedLogHandler(logging.Handler):
    """Blocks the log when work is overdue, which must not delay the exit."""

    def handle(self, record):
        time.sleep(1)


_STARTED, _STARTED_WALL = now(), time.time()

if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger().addHandler(_BlockedLogHandler(logging.CRITICAL))
    asyncio.run(_Member(sys.argv[1], Path(sys.argv[2]), sys.argv[3] == "threaded").serve())
