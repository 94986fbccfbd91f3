"""One run: rounds of overlapping faults, each followed by a calm in which all must recover and is judged."""

import asyncio
import contextlib
import random
from collections import Counter

from tests.chaos import faults
from tests.chaos.judge import Judge
from tests.chaos.member import NAMESPACE
from tests.chaos.observers import Observers
from tests.chaos.plane import APISERVER, FAILURES, SERVERS, Plane
from tests.chaos.pods import Pods
from tests.chaos.resources import Resources
from tests.chaos.workload import BUSY, SLICES, Workload
from vnodeslice_tools.demo.records import now
from vnodeslice_tools.history import Settled, check

_STYLES = ["async", "threaded"] * 2
_RECOVERY_SECONDS = 150
_SILENCE_SECONDS = 240  # longer than recovery may take, so that none can rest on a reset from the network


class Run:
    """An async context manager over a sandbox of the shape `plane.SANDBOX`. It ends what it has started."""

    def __init__(self, sandbox, seed, *, say=print, silence_seconds=_SILENCE_SECONDS):
        self.violations = []
        self.faults = Counter()
        self.resources = Resources()
        self.spared = []  # servers and members that no fault may end, so that a leak would show
        self.slowest_recovery = 0.0
        self.largest_share = 0
        self.plane = Plane(sandbox)
        self._seed, self._say, self._silence_seconds = seed, say, silence_seconds
        self._folder = sandbox.directory / "members"
        self._began = now()
        self._outage_ended_at = 0

    async def __aenter__(self):
        async with contextlib.AsyncExitStack() as stack:
            self._folder.mkdir()
            (self._folder / "ledger").touch()
            self.judge = Judge(self._folder / "ledger")
            await self.plane.open(stack, self._silence_seconds)
            self.observers = Observers(self.plane, self.rng("observers"))
            self.workload = Workload(self.plane, self.observers, self.rng("workload"))
            kubeconfig, port = await self.workload.create(), self.plane.sandbox.process(APISERVER).port
            self.pods = await stack.enter_async_context(
                Pods(self._folder, kubeconfig, port, self._silence_seconds)
            )
            await stack.enter_async_context(_alongside(self.observers.jobs()))
            for style in _STYLES:
                await self.pods.start(style)
            await self.calm()
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *failure):
        return await self._stack.__aexit__(*failure)

    @property
    def counts(self):
        return {"faults": self.faults.total(), **self.judge.counts, **self.observers.counts}

    def rng(self, purpose):
        """The seed decides each lane's faults. Real processes' timing it cannot."""
        return random.Random(f"{self._seed} {purpose}")

    def say(self, text):
        self._say(f"{now() - self._began:7.1f}  {text}")

    def spare_some(self):
        self.spared = [SERVERS[0], *self.pods.live[:2]]

    def mortal(self, rng, style=None):
        mortals = [pod for pod in self.pods.live if pod not in self.spared]
        return rng.choice([pod for pod in mortals if style in (None, pod.style)] or mortals)

    def outage_ends(self):
        self._outage_ended_at = self.observers.truth.revision

    async def storm(self, *lanes):
        """Each lane is (faults, rng), and inflicts its faults in turn while the other lanes do too."""
        async with _alongside(self.workload.jobs()), asyncio.TaskGroup() as tasks:
            for lane in lanes:
                tasks.create_task(self._lane(*lane))
        await self.calm()

    async def outage(self, fault, rng):
        """From one calm to the next, with nobody restarted."""
        await self._inflict(fault, rng)
        await self.calm(after_outage=True)

    async def calm(self, after_outage=False):
        since = now()
        await self.pods.replace_dead()
        self._tell_all("writes off")
        settled, problem = None, "it has not been looked at"
        while problem and now() < since + _RECOVERY_SECONDS:
            await asyncio.sleep(1)
            try:
                settled, problem = await self._look(since)
            except FAILURES as error:
                problem = f"the API fails: {error}"
        took = now() - since
        self.slowest_recovery = max(self.slowest_recovery, took)
        found = [f"no recovery within {_RECOVERY_SECONDS} s: {problem}"] if problem else []
        if after_outage:
            share = self.observers.truth.largest_share(self._outage_ended_at)
            self.largest_share = max(self.largest_share, share)
            self.say(f"since the outage, no member was brought to more than {share} of {SLICES} slices")
            found += ["after an outage, one member was handed the whole ring"] * (share == SLICES)
        found += [*await self._judge_work(settled), *self.observers.judge(), *await self._judge_processes()]
        self.violations += found
        for violation in found[:20]:
            self.say(f"VIOLATION: {violation}")
        self.say(f"calm after {took:.1f} s: {len(self.violations)} violations so far, in {self.counts}")
        self._tell_all("writes on")

    def measure(self):
        pids = {
            getattr(each, "identity", each): (
                self.plane.sandbox.process(each) if each in SERVERS else each.process
            )
            for each in self.spared
            if each in SERVERS or each.dead_by is None
        }
        self.say("; ".join(self.resources.sample(name, process.pid) for name, process in pids.items()))

    async def _lane(self, lane, rng):
        for fault in lane:
            await asyncio.sleep(rng.uniform(0.5, 3))
            if fault in faults.MEMBER_FAULTS:
                await self.pods.replace_dead()
                await asyncio.gather(*(pod.gets_to_work() for pod in self.pods.live))
            await self._inflict(fault, rng)
            if fault in faults.MEMBER_FAULTS:
                await self.pods.replace_dead()

    async def _inflict(self, fault, rng):
        self.say(f"{fault.__name__} ...")
        what = await fault(self, random.Random(rng.random()))
        self.faults[fault.__name__] += 1
        self.say(f"{fault.__name__}: {what}")

    def _tell_all(self, command):
        for pod in self.pods.live:
            pod.tell(command)

    async def _look(self, since):
        """How things stand, and the first reason why that is not yet recovery."""
        await self.pods.replace_dead()
        self._tell_all("writes off")
        live = {pod.identity: pod for pod in self.pods.live}
        registered = sorted(member["spec"]["identity"] for member in await self.workload.members())
        if registered != sorted(live):
            return None, f"the members are {registered}, and the processes {sorted(live)}"
        versions = await self.workload.versions()
        owners = {key: owner for key, owner in (await self.workload.owners()).items() if owner in live}
        caches = {identity: await pod.cache() for identity, pod in live.items()}
        if mute := [identity for identity, cache in caches.items() if cache is None]:
            return None, f"{mute} do not answer"
        settled = Settled(versions, owners, caches)
        for pod in live.values():
            pod.reader.catch_up()
        last = {key: live[owner].reader.last_finished.get(key) for key, owner in owners.items()}
        if findings := check(filter(None, last.values()), settled=settled).findings:
            return settled, str(findings[0])
        if idle := [name for name in BUSY if last[f"{NAMESPACE}/{name}"].start < since]:
            return settled, f"{len(idle)} keys are not at work, such as {idle[0]}"
        return settled, self.observers.lag()

    async def _judge_work(self, settled):
        """On a thread, since the links run on this loop."""
        dead = [pod for pod in self.pods.all if pod.dead_by is not None]

        def judge():
            refusals, until, ended, running = self.judge.read_ledger(), now(), [], []
            for pod in self.pods.all:
                over, unended = pod.reader.take(pod.dead_by or until)
                ended += over
                (ended if pod in dead else running).extend(unended)
            return self.judge.judge(ended, running, self.pods.freezes, refusals, settled)

        found = await asyncio.to_thread(judge)
        found += [
            f"{pod.identity} ended by itself with the status {pod.process.returncode}"
            for pod in dead
            if pod.process.returncode not in pod.allowed_statuses
        ]
        await self.pods.replace_dead()
        await self.pods.forget(dead)
        self.pods.freezes.clear()
        return found

    async def _judge_processes(self):
        sandbox = self.plane.sandbox
        if dead := [process.name for process in sandbox.processes() if not sandbox.running(process.name)]:
            await self.plane.restart(*dead)
        return [f"{name} ended by itself" for name in dead]


@contextlib.asynccontextmanager
async def _alongside(jobs):
    """Run the jobs for as long as the block. If one fails, so does the block."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(job) for job in jobs]
        yield
        for task in tasks:
            task.cancel()
