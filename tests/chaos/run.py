"""One chaos run: rounds of concurrent faults. After each round everything must recover, and is checked."""

import asyncio
import contextlib
import random
from collections import Counter

from tests.chaos import faults
from tests.chaos.api_checker import ApiChecker
from tests.chaos.control_plane import APISERVER, FAILURES, SERVERS, ControlPlane
from tests.chaos.member import NAMESPACE
from tests.chaos.pods import Pods
from tests.chaos.resource_usage import ResourceUsage
from tests.chaos.work_checker import WorkChecker
from tests.chaos.workload import BUSY, SLICES, Workload
from tests.support import wait_for_async
from vnodeslice_tools.fleet.records import now
from vnodeslice_tools.fleet.replicas import Fleet
from vnodeslice_tools.history import Settled, check
from vnodeslice_tools.shipped import condition

_STYLES = ["async", "threaded"] * 2
_HEALTHY_CONDITIONS = {"Ready": "True", "MembersDiffer": "False", "CrashLoop": "False"}
_RECOVERY_SECONDS = 150
# This is longer than recovery may take, so that no recovery can depend on a TCP reset.
_SILENCE_SECONDS = 240


class Run:
    """An async context manager for a sandbox started with `SANDBOX`. It stops whatever it has started."""

    def __init__(self, sandbox, seed, *, log=print, silence_seconds=_SILENCE_SECONDS):
        self.violations = []
        self.faults = Counter()
        self.tally = Counter()  # This counts what the faults are seen to have brought about.
        self.resources = ResourceUsage()
        # No fault may stop these servers and members, so that a leak in them has time to show.
        self.spared = []
        self.slowest_recovery = 0.0
        self.largest_share = 0
        self.most_deaths = 0
        self.plane = ControlPlane(sandbox)
        self._seed, self._log, self._silence_seconds = seed, log, silence_seconds
        self._began = now()
        self._outage_ended_at = 0

    async def __aenter__(self):
        async with contextlib.AsyncExitStack() as stack:
            await self.plane.open(stack, self._silence_seconds)
            self.api_checker = ApiChecker(self.plane, self.rng("API checker"))
            self.workload = Workload(self.plane, self.api_checker, self.rng("workload"))
            sandbox = self.plane.sandbox
            fleet = stack.enter_context(Fleet(sandbox.directory / "members", await self.workload.create()))
            (fleet.directory / "ledger").touch()
            self.work_checker = WorkChecker(fleet.directory / "ledger")
            self.pods = await stack.enter_async_context(
                Pods(fleet, sandbox.process(APISERVER).port, self._silence_seconds)
            )
            await stack.enter_async_context(_in_background(self.api_checker.jobs()))
            for style in _STYLES:
                await self.pods.start(style)
            await self.recover_and_check()
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *failure):
        return await self._stack.__aexit__(*failure)

    @property
    def counts(self):
        return {"faults": self.faults.total(), **self.work_checker.counts, **self.api_checker.counts}

    def rng(self, purpose):
        """The seed decides which faults are injected, but not the timing of the real processes."""
        return random.Random(f"{self._seed} {purpose}")

    def log(self, text):
        self._log(f"{now() - self._began:7.1f}  {text}")

    def violate(self, text):
        self.violations.append(text)
        self.log(f"VIOLATION: {text}")

    async def expect(self, condition, what, seconds):
        """Wait for a condition, and return whether it came true. It is a violation if it did not."""
        try:
            return bool(await wait_for_async(condition, what, timeout=seconds, interval=0.5))
        except AssertionError as error:
            self.violate(str(error))
            return False

    def spare_some_processes(self):
        self.spared = [SERVERS[0], *self.pods.live[:2]]

    def choose_victim(self, rng, style=None):
        candidates = [pod for pod in self.pods.live if pod not in self.spared]
        return rng.choice([pod for pod in candidates if style in (None, pod.style)] or candidates)

    def outage_ends(self):
        self._outage_ended_at = self.api_checker.etcd_history.revision

    async def run_round(self, *lanes):
        """Run the lanes concurrently. Each lane is (faults, rng), and injects its faults in order."""
        async with _in_background(self.workload.jobs()), asyncio.TaskGroup() as tasks:
            for lane in lanes:
                tasks.create_task(self._run_lane(*lane))
        await self.recover_and_check()

    async def outage(self, fault, rng):
        """Inject one outage into a recovered ring, and check that it recovers with no member restarted."""
        await self._inject(fault, rng)
        await self.recover_and_check(after_outage=True)

    async def recover_and_check(self, after_outage=False):
        since = now()
        await self.pods.replace_exited()
        self._send_to_all("writes off")
        settled, problem = None, "the ring has not been inspected yet"
        while problem and now() < since + _RECOVERY_SECONDS:
            await asyncio.sleep(1)
            try:
                settled, problem = await self._inspect(since)
            except FAILURES as error:
                problem = f"the API fails: {error}"
        took = now() - since
        self.slowest_recovery = max(self.slowest_recovery, took)
        found = [f"no recovery within {_RECOVERY_SECONDS} s: {problem}"] if problem else []
        if after_outage:
            share = self.api_checker.etcd_history.largest_share(self._outage_ended_at)
            self.largest_share = max(self.largest_share, share)
            self.log(f"since the outage, no member was granted more than {share} of {SLICES} slices")
            found += ["after an outage, one member was handed the whole ring"] * (share == SLICES)
        found += [*await self._check_work(settled), *self.api_checker.check(), *await self._check_processes()]
        self.violations += found
        for violation in found[:20]:
            self.log(f"VIOLATION: {violation}")
        self.log(f"recovered after {took:.1f} s: {len(self.violations)} violations so far, in {self.counts}")
        self._send_to_all("writes on")

    def measure(self):
        pids = {name: self.plane.sandbox.process(name).pid for name in SERVERS if name in self.spared}
        pids |= {pod.identity: pod.replica.process.pid for pod in self.pods.live if pod in self.spared}
        self.log("; ".join(self.resources.sample(name, pid) for name, pid in pids.items()))

    async def _run_lane(self, lane, rng):
        for fault in lane:
            await asyncio.sleep(rng.uniform(0.5, 3))
            if fault in faults.MEMBER_FAULTS:
                await self.pods.replace_exited()
                await asyncio.gather(*(pod.wait_for_first_reconcile() for pod in self.pods.live))
            await self._inject(fault, rng)
            if fault in faults.MEMBER_FAULTS:
                await self.pods.replace_exited()

    async def _inject(self, fault, rng):
        self.log(f"{fault.__name__} ...")
        what = await fault(self, random.Random(rng.random()))
        self.faults[fault.__name__] += 1
        self.log(f"{fault.__name__}: {what}")

    def _send_to_all(self, command):
        for pod in self.pods.live:
            pod.replica.send(command)

    async def _inspect(self, since):
        """Return the current state, and the first reason why the ring does not yet count as recovered."""
        await self.pods.replace_exited()
        self._send_to_all("writes off")
        # Members that are killed one after another look like a crash loop, and trials can take many minutes.
        self.tally[
            "suspected slices freed by annotation after other faults"
        ] += await self.workload.lift_holds()
        live = {pod.identity: pod for pod in self.pods.live}
        registered = sorted(member["spec"]["identity"] for member in await self.workload.members())
        if registered != sorted(live):
            return None, f"the members are {registered}, and the processes {sorted(live)}"
        versions = await self.workload.versions()
        owners = {key: owner for key, owner in (await self.workload.owners()).items() if owner in live}
        caches = {identity: await pod.cache() for identity, pod in live.items()}
        if silent := [identity for identity, cache in caches.items() if cache is None]:
            return None, f"{silent} do not answer"
        settled = Settled(versions, owners, caches)
        for pod in live.values():
            pod.replica.records.catch_up()
        last = {key: live[owner].replica.records.last_finished.get(key) for key, owner in owners.items()}
        if findings := check(filter(None, last.values()), settled=settled).findings:
            return settled, str(findings[0])
        if idle := [name for name in BUSY if last[f"{NAMESPACE}/{name}"].start < since]:
            return settled, f"{len(idle)} keys have not been reconciled again, such as {idle[0]}"
        ring = await self.workload.ring()
        for name, healthy in _HEALTHY_CONDITIONS.items():
            if (found := condition(ring, name)).get("status", "False") != healthy:
                return settled, f"every key is at work, but the Ring says {found}"
        return settled, self.api_checker.lag()

    async def _check_work(self, settled):
        """The check runs on a thread, because it would otherwise stall the links on this event loop."""
        exited = self.pods.exited

        def check_records():
            refusals, until, ended, running = self.work_checker.read_ledger(), now(), [], []
            for pod in self.pods.all:
                finished, unfinished = pod.replica.records.take(pod.replica.exited_at or until)
                ended += finished
                (ended if pod in exited else running).extend(unfinished)
            return self.work_checker.check(ended, running, self.pods.freezes, refusals, settled)

        found = await asyncio.to_thread(check_records)
        found += [
            f"{pod.identity} exited unexpectedly with status {pod.replica.process.returncode}"
            for pod in exited
            if pod.replica.process.returncode not in pod.allowed_statuses
        ]
        await self.pods.replace_exited()
        await self.pods.remove(exited)
        self.pods.freezes.clear()
        return found

    async def _check_processes(self):
        sandbox = self.plane.sandbox
        if exited := [process.name for process in sandbox.processes() if not sandbox.running(process.name)]:
            await self.plane.restart(*exited)
        return [f"{name} exited unexpectedly" for name in exited]


@contextlib.asynccontextmanager
async def _in_background(jobs):
    """Run the jobs in the background while the block runs. If a job fails, so does the block."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(job) for job in jobs]
        yield
        for task in tasks:
            task.cancel()
