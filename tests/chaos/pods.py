"""The members under test: a fleet in which each replica reaches kube-apiserver through its own link."""

import asyncio
import contextlib
import itertools
import json
import signal

import yaml

from tests.chaos import member
from tests.support import wait_for_async
from tests.support.links import HOST, Link
from vnodeslice_tools.fleet.records import now
from vnodeslice_tools.history import Freeze

EXIT_OVERDUE = 70
_START_SECONDS = 20


class Pod:
    """A replica, its link, and the exit statuses that the faults injected so far can explain."""

    def __init__(self, replica, style, link):
        self.replica, self.style, self.link = replica, style, link
        self.identity = replica.identity
        self.allowed_statuses = {member.POISON_STATUS}

    @property
    def running(self):
        return self.replica.exited_at is None

    def allow_overdue_exit(self):
        """From now on the member may exit by itself, as it must when its work outlasts its deadline."""
        self.allowed_statuses.add(EXIT_OVERDUE)

    async def kill(self):
        self.allowed_statuses.add(-signal.SIGKILL)
        await asyncio.to_thread(self.replica.kill)

    async def terminate(self):
        # A process that is still starting has no signal handler yet, so SIGTERM kills it.
        self.allowed_statuses |= {0, -signal.SIGTERM}
        await asyncio.to_thread(self.replica.terminate)

    async def sleep_while_running(self, seconds, until=lambda: False):
        end = now() + seconds
        while self.running and now() < end and not until():
            await asyncio.sleep(0.1)

    async def wait_for_first_reconcile(self):
        """Wait for the first record, because a fault would test little while the process is starting."""
        await self.sleep_while_running(_START_SECONDS, until=lambda: self.replica.records.path.stat().st_size)

    def notes(self, prefix):
        """Return the rest of each line with this prefix that the member has noted."""
        file = self.replica.log.with_suffix(".notes")
        lines = file.read_text().splitlines() if file.exists() else []
        return [line.removeprefix(prefix).strip() for line in lines if line.startswith(prefix)]

    async def order(self, command, prefix, seconds):
        """Send a command, and return the rest of the next note with this prefix, or None if none comes."""
        before = len(self.notes(prefix))
        self.replica.send(command)
        await self.sleep_while_running(seconds, until=lambda: len(self.notes(prefix)) > before)
        return next(iter(self.notes(prefix)[before:]), None)

    def last_finished(self, key):
        self.replica.records.catch_up()
        return self.replica.records.last_finished.get(key)

    async def cache(self):
        """Return the resourceVersion of each key in the member's cache, or None if it does not answer."""
        file = self.replica.log.with_suffix(".cache")
        file.unlink(missing_ok=True)
        self.replica.send("cache")
        with contextlib.suppress(AssertionError):
            await wait_for_async(file.exists, "a member's cache", timeout=5)
            return json.loads(file.read_text())


class Pods:
    """Replaces pods as a ReplicaSet would."""

    def __init__(self, fleet, apiserver_port, silence_seconds):
        self.all = []  # A pod that has exited stays here until its records have been checked.
        self.freezes = []
        self._fleet = fleet
        self._new_link = lambda: Link(apiserver_port, silence_seconds)
        self._numbers = itertools.count()
        self._replaced = set()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.remove(list(self.all))

    @property
    def live(self):
        return [pod for pod in self.all if pod.running]

    @property
    def exited(self):
        return [pod for pod in self.all if not pod.running]

    async def start(self, style):
        fleet, identity = self._fleet, f"{style}-{next(self._numbers)}"
        link = await self._new_link().__aenter__()
        config = yaml.safe_load(fleet.kubeconfig.read_text())
        config["clusters"][0]["cluster"]["server"] = f"https://{HOST}:{link.port}"
        kubeconfig = fleet.directory / f"{identity}.kubeconfig"
        kubeconfig.write_text(yaml.safe_dump(config))
        arguments = ["-P", member.__file__, identity, fleet.directory, style]
        self.all.append(Pod(fleet.launch(identity, *arguments, KUBECONFIG=str(kubeconfig)), style, link))
        return self.all[-1]

    async def replace(self, pod):
        """Start the pod's replacement, unless it already has one."""
        if pod not in self._replaced:
            self._replaced.add(pod)
            return await self.start(pod.style)
        return None

    async def replace_exited(self):
        for pod in self.exited:
            await self.replace(pod)

    async def remove(self, pods):
        for pod in pods:
            self.all.remove(pod)
            self._replaced.discard(pod)
            self._fleet.remove(pod.identity)
            await pod.link.__aexit__()

    @contextlib.contextmanager
    def frozen(self, pod):
        start = now()
        pod.replica.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            pod.replica.process.send_signal(signal.SIGCONT)
            self.freezes.append(Freeze(pod.identity, start, now()))
