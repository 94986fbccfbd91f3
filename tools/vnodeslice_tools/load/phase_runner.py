"""Runs consecutive phases on one target, where each phase's state adds to the previous one."""

import math
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from vnodeslice._api.kinds import API_VERSION, resource_path, slice_name
from vnodeslice_tools.cluster import ClusterError
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.load import generator
from vnodeslice_tools.load.generator_setup import OBJECT_LABEL, canary_name, ring_name
from vnodeslice_tools.load.indicators import RECOVERY, PauseTracker, evaluate, whole_again_at
from vnodeslice_tools.load.observations import Observations, SliceEvent
from vnodeslice_tools.load.profiles import profiled
from vnodeslice_tools.load.results import PhaseResult, ProcessUsage
from vnodeslice_tools.load.scenario import EMPTY, DesiredState, Phase, title
from vnodeslice_tools.load.targets import Target
from vnodeslice_tools.load.usage import MACHINE, UsageSample, UsageSampler
from vnodeslice_tools.load.worker_pool import WorkerPool
from vnodeslice_tools.shipped import new_object

ShowProgress = Callable[[str, float, float], None]
"""Receives a description of the current step, the amount done and the total."""

_POLL_SECONDS = 0.25
_START_DELAY_SECONDS = 0.05
_STALLED_SECONDS = 60.0
_TIMEOUT_SECONDS = 120.0
_FROZEN_LEASES = 2
_UNCAP_SECONDS_PER_RING = 0.1
_CONNECTIONS = re.compile(r"^vnodeslice_connections (\S+)$", re.MULTILINE)
_LAG_METRIC = "vnodeslice_event_loop_lag_seconds_bucket"


class PhaseRunner:
    def __init__(self, target: Target, workers: WorkerPool, show: ShowProgress, profiler: str | None) -> None:
        self._target, self._workers, self._progress, self._profiler = target, workers, show, profiler
        self._title = ""
        self._state = EMPTY
        self._capped: list[str] = []
        self._pauses, self._sampler = PauseTracker(), UsageSampler()
        self._rings = resource_path("rings", target.namespace)
        workers.set_up(target)
        target.cluster.create([self._ring(canary_name(target.label), {"slices": 1})])

    def run(self, phase: Phase, stem: Path) -> PhaseResult:
        """Run one phase. Metrics and profiles are saved in files whose names begin with `stem`."""
        self._title = title(phase.name, phase.state, phase.raised)
        state = phase.state
        self._capped += self._prepare(state)
        lags = _lag_buckets(self._target.scrape())
        self._sampler.peak_bytes.clear()
        servers = {name: pid for name, pid in self._target.pids().items() if name.startswith("server-")}
        # A step of a raised phase is abandoned as soon as it is certain to miss an objective.
        longest_objective = max(each or 0 for each in phase.objectives.values())
        timeout = 1 + longest_objective if phase.raised else _TIMEOUT_SECONDS
        with profiled(self._profiler, servers, stem):
            began = self._sample()
            self._ramp_up(phase, timeout)
            self._uncap(timeout)
            reached = self._sample()
            thawed_at = self._freeze(phase)
            self._hold(phase)
            held = self._sample()
            members = sum(self._workers.broadcast(generator.end_hold))
            settled = self._settle("settling", timeout + (state.lease if state.crashes else 0))
            if phase.restart:
                waiting = self._polls(time.monotonic() + _TIMEOUT_SECONDS)
                settled &= any(self._target.scrape().keys() >= servers.keys() for _ in waiting)
        durations, failures, events, lost = self._collect()
        if thawed_at and (whole_at := whole_again_at(events, reached.time, time.monotonic())):
            durations[RECOVERY] = [max(0, whole_at - thawed_at - state.lease)]
        indicators, distributions = evaluate(durations, lost, phase.objectives)
        scrapes = self._target.scrape()
        for name, text in scrapes.items():
            stem.with_name(f"{stem.name}-{name}.prom").write_text(text)
        return PhaseResult(
            name=phase.name,
            state=state,
            raised=phase.raised,
            against=phase.against,
            seconds=round(time.monotonic() - began.time, 1),
            settled=settled and not self._capped,
            indicators=indicators,
            distributions=distributions,
            failed_attempts=failures,
            processes={
                name: ProcessUsage(reached.cores_since(began, name), held.cores_since(reached, name), peak)
                for name, peak in self._sampler.peak_bytes.items()
            },
            machine_cores_holding=held.cores_since(reached, MACHINE) if MACHINE in held.cpu_seconds else None,
            members=members,
            offered_members=state.all_members + state.offered_newcomers(phase.hold),
            connections={
                name: int(float(found[1]))
                for name, text in scrapes.items()
                if (found := _CONNECTIONS.search(text))
            },
            loop_lag_at_most=_worst_lag(lags, _lag_buckets(scrapes)) if self._target.sandbox else None,
        )

    def _show(self, what: str, done: float, total: float) -> None:
        self._progress(f"{self._title}: {what}", done, total)

    def _ring(self, name: str, spec: dict[str, int]) -> dict[str, object]:
        namespace, labels = self._target.namespace, {OBJECT_LABEL: self._target.label}
        return new_object(API_VERSION, "Ring", name=name, namespace=namespace, labels=labels) | {"spec": spec}

    def _prepare(self, state: DesiredState) -> list[str]:
        """Create the rings and objects, outside the measurement. Return those given maxSlicesPerMember.

        Without that limit, the first member would take every slice, and each later join would move some.
        """
        old, cluster = self._state, self._target.cluster
        names = [ring_name(self._target.label, number) for number in range(state.rings)]
        spec = {"slices": state.slices, "leaseDurationSeconds": state.lease, "settleSeconds": state.settle}
        cap = {"maxSlicesPerMember": math.ceil(state.slices / state.members)} if state.members else {}
        cluster.create(self._ring(name, spec | cap) for name in names[old.rings :])
        empty = names[: old.rings] if cap and not old.members else []
        for name in empty:
            cluster.merge(f"{self._rings}/{name}", {"spec": cap})
        for number, name in enumerate(names[old.rings :], old.rings):
            earlier = number * state.slices
            count_slices = partial(self._count_slices, name, state.slices, earlier)
            for count in _until_done(count_slices, state.slices, f"the slices of {name}"):
                self._show("creating slices", earlier + count, state.rings * state.slices)
        self._workers.broadcast(generator.prepare, state)
        wanted = state.objects - old.objects
        if self._target.members.account:
            wanted += state.all_members + state.newcomers - old.all_members
        for count in _until_done(self._created, wanted, "objects and tokens"):
            self._show("creating objects and tokens", count, wanted)
        return empty + names[old.rings :] if cap else []

    def _count_slices(self, ring: str, wanted: int, in_earlier_rings: int) -> int:
        """The server creates slices in order, so the ring is complete once the last one exists."""
        cluster, slices = self._target.cluster, resource_path("virtualnodeslices", self._target.namespace)
        if cluster.find(f"{slices}/{slice_name(ring, wanted - 1)}"):
            return wanted
        in_namespace: int = cluster.get(slices, limit=1)["metadata"].get("remainingItemCount", 0)
        return min(wanted - 1, in_namespace - in_earlier_rings)

    def _ramp_up(self, phase: Phase, timeout: float) -> None:
        old, state, self._state = self._state, phase.state, phase.state
        wanted = state.all_members - old.all_members + state.watchers - old.watchers
        until_loss = phase.raised and phase.objectives["leasesLost"] == 0
        self._workers.broadcast(generator.ramp_up, state, time.monotonic() + _START_DELAY_SECONDS)
        done, progress_at = 0, time.monotonic()
        timeout = max(timeout, 2 / state.join_rate) if state.join_rate else timeout
        while done < wanted and time.monotonic() < progress_at + timeout:
            self._show("joining", done, wanted)
            time.sleep(_POLL_SECONDS)
            self._sample()
            if until_loss and any(self._workers.broadcast(generator.has_lost_leases)):
                break
            if done != (done := self._created()):
                progress_at = time.monotonic()
        self._settle("starting up", timeout)

    def _uncap(self, timeout: float) -> None:
        """Unset maxSlicesPerMember. If an overloaded server leaves it set, the phase is not settled."""
        until = time.monotonic() + timeout + _UNCAP_SECONDS_PER_RING * len(self._capped)
        while self._capped and time.monotonic() < until:
            path = f"{self._rings}/{self._capped[-1]}"
            try:
                self._target.cluster.merge(path, {"spec": {"maxSlicesPerMember": None}})
                self._capped.pop()
            except ClusterError as error:
                if 400 <= error.code < 500 and error.code != 429:
                    raise
                time.sleep(_POLL_SECONDS)

    def _freeze(self, phase: Phase) -> float | None:
        """Cause an outage that outlasts every lease, and return when it ended."""
        if not phase.freeze:
            return None
        seconds, start = _FROZEN_LEASES * phase.state.lease, time.monotonic()
        with self._target.frozen(phase.freeze):
            for now in self._polls(start + seconds):
                self._show(f"freezing {phase.freeze}", now - start, seconds)
        return time.monotonic()

    def _hold(self, phase: Phase) -> None:
        start = time.monotonic() + _START_DELAY_SECONDS
        self._workers.broadcast(generator.hold, start, phase.hold)
        if phase.restart and (sandbox := self._target.sandbox):
            scrapes = self._target.scrape()
            name = next((name for name in scrapes if "\nvnodeslice_planner 1" in scrapes[name]), "server-0")
            self._show(f"restarting {name}", 0, phase.hold)
            sandbox.stop(name, grace_seconds=30 if phase.restart == "graceful" else 0)
            sandbox.restart(name, wait=False)
        for now in self._polls(start + phase.hold):
            self._created()  # This raises any error that a generator has met.
            self._show("holding", now - start, phase.hold)

    def _settle(self, what: str, seconds: float) -> bool:
        """Wait until every request that is already due has finished, and every slice is open."""
        state, since = self._state, time.monotonic()
        wanted = state.rings * state.slices if state.members else 0
        for _ in self._polls(since + seconds):
            opened = self._workers.broadcast(generator.open_slices_if_settled, since)
            if None not in opened and sum(filter(None, opened)) == wanted:
                return True
            self._show(what, time.monotonic() - since, seconds)
        return False

    def _collect(self) -> tuple[dict[str, list[float]], dict[str, int], list[SliceEvent], int]:
        durations: defaultdict[str, list[float]] = defaultdict(list)
        failures: Counter[str] = Counter()
        events: list[SliceEvent] = []
        lost = 0
        for encoded in self._workers.broadcast(generator.collect):
            seen = msgspec.json.decode(encoded, type=Observations)
            for name, samples in seen.durations.items():
                durations[name] += samples
            failures.update(seen.failures)
            events += seen.slice_events
            lost += seen.leases_lost
        return {**durations, **self._pauses.pauses(events, time.monotonic())}, dict(failures), events, lost

    def _created(self) -> int:
        return sum(self._workers.broadcast(generator.created))

    def _polls(self, until: float) -> Iterator[float]:
        while (now := time.monotonic()) < until:
            self._sample()
            yield now
            time.sleep(max(0, min(_POLL_SECONDS, until - time.monotonic())))

    def _sample(self) -> UsageSample:
        return self._sampler.read(self._target.pids() | self._workers.pids())


def _until_done(count: Callable[[], int], wanted: int, what: str) -> Iterator[int]:
    last, changed_at = -1, time.monotonic()
    while (done := count()) < wanted:
        if done != last:
            last, changed_at = done, time.monotonic()
        elif time.monotonic() - changed_at > _STALLED_SECONDS:
            raise ToolError(
                f"creating {what} has made no progress for {_STALLED_SECONDS:g} s, at {done} of {wanted}"
            )
        yield done
        time.sleep(_POLL_SECONDS)


def _lag_buckets(scrapes: dict[str, str]) -> dict[tuple[str, float], float]:
    """Return the non-cumulative count of each event loop lag bucket, by replica and upper bound.

    A replica's name includes its start time, because a restart resets its counts.
    """
    counts = {}
    for name, text in scrapes.items():
        lines = [line for line in text.splitlines() if line.startswith(("process_start_time", _LAG_METRIC))]
        samples = [
            s for family in text_string_to_metric_families("\n".join(lines) + "\n") for s in family.samples
        ]
        started, below = [sample.value for sample in samples if sample.name != _LAG_METRIC], 0.0
        for sample in samples:
            if sample.name == _LAG_METRIC:
                counts[f"{name} {started}", float(sample.labels["le"])] = sample.value - below
                below = sample.value
    return counts


def _worst_lag(before: dict[tuple[str, float], float], after: dict[tuple[str, float], float]) -> float | None:
    bound = max((key[1] for key, count in after.items() if count > before.get(key, 0)), default=math.inf)
    return bound if bound < math.inf else None
