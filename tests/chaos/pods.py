"""The members' processes, each behind a link of its own."""

import asyncio
import contextlib
import itertools
import json
import signal
import subprocess
import sys
import threading

import yaml

from tests.chaos import member
from tests.chaos.links import HOST, Link
from tests.support import wait_for_async
from vnodeslice_tools.demo.records import Reader, now
from vnodeslice_tools.history import Freeze
from vnodeslice_tools.sandbox._processes import environment

_EXIT_OVERDUE = 70
_EXIT_SECONDS = 60
_START_SECONDS = 20


class Pod:
    def __init__(self, identity, style, folder, link, kubeconfig):
        self.identity, self.style, self.link = identity, style, link
        self.dead_by = None
        self.allowed_statuses = set()
        self._cache_file = folder / f"{identity}.cache"
        records, own_kubeconfig = folder / f"{identity}.jsonl", folder / f"{identity}.kubeconfig"
        records.touch()
        self._records = records
        self.reader = Reader(records, identity)
        config = yaml.safe_load(kubeconfig.read_text())
        config["clusters"][0]["cluster"]["server"] = f"https://{HOST}:{link.port}"
        own_kubeconfig.write_text(yaml.safe_dump(config))
        with (folder / f"{identity}.log").open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", member.__file__, identity, folder, style],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
                env=environment() | {"KUBECONFIG": str(own_kubeconfig)},
                # Should we be killed while it is frozen, the kernel hangs up on its orphaned group.
                process_group=0,
            )
        threading.Thread(target=self._reap, daemon=True).start()

    def _reap(self):
        """On a thread, since running work counts as running until the time that is noted here."""
        self.process.wait()
        self.dead_by = now()

    def tell(self, command):
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(f"{command}\n".encode())

    def may_overrun(self):
        """From now on it may end itself, as a member must whose work outlasts its deadline."""
        self.allowed_statuses.add(_EXIT_OVERDUE)

    async def kill(self):
        self.allowed_statuses.add(-signal.SIGKILL)
        self.process.kill()
        await self._ended()

    async def terminate(self):
        self.allowed_statuses |= {0, -signal.SIGTERM}  # the latter while Python is still starting
        self.process.terminate()
        await self._ended()

    async def lasts(self, seconds, unless=lambda: False):
        """Sleep, but no longer than it lives."""
        end = now() + seconds
        while self.dead_by is None and now() < end and not unless():
            await asyncio.sleep(0.1)

    async def gets_to_work(self):
        """Give it time to, since a fault in a process that is still starting would show little."""
        await self.lasts(_START_SECONDS, unless=lambda: self._records.stat().st_size)

    async def cache(self):
        """Its keys' versions, or None if it does not answer."""
        self._cache_file.unlink(missing_ok=True)
        self.tell("cache")
        with contextlib.suppress(AssertionError):
            await wait_for_async(self._cache_file.exists, "a member's cache", timeout=5)
            return json.loads(self._cache_file.read_text())

    async def _ended(self):
        await wait_for_async(lambda: self.dead_by, f"{self.identity} to exit", timeout=_EXIT_SECONDS)


class Pods:
    def __init__(self, folder, kubeconfig, apiserver_port, silence_seconds):
        self.all = []  # the dead too, until their records have been judged
        self.freezes = []
        self._folder, self._kubeconfig = folder, kubeconfig
        self._new_link = lambda: Link(apiserver_port, silence_seconds)
        self._numbers = itertools.count()
        self._replaced = set()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        for pod in self.all:
            pod.process.kill()
        for pod in self.all:
            await pod.kill()
        await self.forget(list(self.all))

    @property
    def live(self):
        return [pod for pod in self.all if pod.dead_by is None]

    async def start(self, style):
        link = await self._new_link().__aenter__()
        self.all.append(Pod(f"{style}-{next(self._numbers)}", style, self._folder, link, self._kubeconfig))
        return self.all[-1]

    async def replace(self, pod):
        """Start its successor, unless that has been done."""
        if pod not in self._replaced:
            self._replaced.add(pod)
            return await self.start(pod.style)
        return None

    async def replace_dead(self):
        for pod in [pod for pod in self.all if pod.dead_by is not None]:
            await self.replace(pod)

    async def forget(self, dead):
        for pod in dead:
            self.all.remove(pod)
            self._replaced.discard(pod)
            pod.process.stdin.close()
            await pod.link.__aexit__()

    @contextlib.contextmanager
    def frozen(self, pod):
        start = now()
        pod.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            pod.process.send_signal(signal.SIGCONT)
            self.freezes.append(Freeze(pod.identity, start, now()))
