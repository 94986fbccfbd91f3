"""One target with its generators, taken through phases whose states grow from one another."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from vnodeslice._api.kinds import API_VERSION, resource_path
from vnodeslice_tools.cluster import ClusterError
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.load.indicators import PauseTracker, judge
from vnodeslice_tools.load.member import OBJECT_LABEL
from vnodeslice_tools.load.messages import Collect, HoldLoad, Poll, Prepare, RampUp, canary_name, ring_name
from vnodeslice_tools.load.observations import SliceEvent
from vnodeslice_tools.load.profiles import profiled
from vnodeslice_tools.load.results import PhaseResult, ProcessUsage
from vnodeslice_tools.load.scenario import DesiredState, Phase, title
from vnodeslice_tools.load.targets import Target
from vnodeslice_tools.load.usage import MACHINE, UsageSample, UsageSampler
from vnodeslice_tools.load.worker_pool import WorkerPool

Show = Callable[[str, float, float], None]
"""Tells what is being done, and how much of how much is done."""

_POLL_SECONDS = 0.25
_LEAD_SECONDS = 0.05
_STALLED_SECONDS = 60.0
_PATIENCE_SECONDS = 120.0
_UNCAP_SECONDS_PER_RING = 0.1
_LAG = "vnodeslice_event_loop_lag_seconds_bucket"


class PhaseRunner:
    def __init__(self, target: Target, crew: WorkerPool, show: Show, profiler: str | None) -> None:
        self._target, self._crew, self._tell, self._profiler = target, crew, show, profiler
        self._title = ""
        self._state = DesiredState(rings=0, watchers=0)
        self._capped: list[str] = []
        self._ledger, self._meter = PauseTracker(), UsageSampler()
        self._rings = resource_path("rings", target.namespace)
        crew.set_up(target)
        target.cluster.create([self._ring(canary_name(target.label), {"slices": 1})])

    def run(self, phase: Phase, stem: Path) -> PhaseResult:
        """The scrapes and profiles go to files whose names begin with `stem`."""
        self._title = title(phase.name, phase.state, phase.raised)
        state = phase.state
        self._capped += self._prepare(state)
        lags = _lags(self._target.scrape())
        self._meter.peak_bytes.clear()
        servers = {name: pid for name, pid in self._target.pids().items() if name.startswith("server-")}
        # A step that is past the limit is given up as soon as it has surely missed.
        patience = (
            1 + max(each or 0 for each in phase.objectives.values()) if phase.raised else _PATIENCE_SECONDS
        )
        with profiled(self._profiler, servers, stem):
            began = self._read()
            self._reach(
                state, patience, until_loss=bool(phase.raised) and phase.objectives["leasesLost"] == 0
            )
            self._uncap(patience)
            reached = self._read()
            self._hold(phase)
            held = self._read()
            settled = self._rest("coming to rest", patience + (state.lease if state.crashes else 0))
            if phase.restart:
                waiting = self._polls(time.monotonic() + _PATIENCE_SECONDS)
                settled &= any(self._target.scrape().keys() >= servers.keys() for _ in waiting)
        durations, failures, lost = self._collect()
        indicators, distributions = judge(durations, lost, phase.objectives)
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
                for name, peak in self._meter.peak_bytes.items()
            },
            machine_cores_holding=held.cores_since(reached, MACHINE) if MACHINE in held.cpu_seconds else None,
            loop_lag_at_most=_worst_lag(lags, _lags(scrapes)) if self._target.sandbox else None,
        )

    def _show(self, what: str, done: float, total: float) -> None:
        self._tell(f"{self._title}: {what}", done, total)

    def _ring(self, name: str, spec: dict[str, int]) -> dict[str, object]:
        metadata = {
            "name": name,
            "namespace": self._target.namespace,
            "labels": {OBJECT_LABEL: self._target.label},
        }
        return {"apiVersion": API_VERSION, "kind": "Ring", "metadata": metadata, "spec": spec}

    def _prepare(self, state: DesiredState) -> list[str]:
        """Make the rings and objects, which is not measured. Returns the rings that were given a cap.

        Without one, a ring's first member would take every slice and each later one would move some.
        """
        old, cluster = self._state, self._target.cluster
        names = [ring_name(self._target.label, number) for number in range(state.rings)]
        spec = {"slices": state.slices, "leaseDurationSeconds": state.lease, "settleSeconds": state.settle}
        cap = {"maxSlicesPerMember": math.ceil(state.slices / state.members)} if state.members else {}
        cluster.create(self._ring(name, spec | cap) for name in names[old.rings :])
        empty = names[: old.rings] if cap and not old.members else []
        for name in empty:
            cluster.merge(f"{self._rings}/{name}", {"spec": cap})
        slices = resource_path("virtualnodeslices", self._target.namespace)

        def made(name: str) -> int:
            """Slices are made in order, so the last one tells when a ring is whole."""
            if cluster.find(f"{slices}/{name}-{state.slices - 1:05d}"):
                return state.slices
            return min(
                state.slices - 1, cluster.get(slices, limit=1)["metadata"].get("remainingItemCount", 0) - done
            )

        for number, name in enumerate(names[old.rings :], old.rings):
            done = number * state.slices
            for count in _until_done(lambda: made(name), state.slices, f"the slices of {name}"):  # noqa: B023
                self._show("making slices", done + count, state.rings * state.slices)
        self._crew.order(Prepare(state))
        wanted = state.objects - old.objects
        if self._target.members.account:
            wanted += state.rings * state.members - old.rings * old.members
        for count in _until_done(
            lambda: sum(each.done for each in self._crew.order(Poll(0))), wanted, "objects and tokens"
        ):
            self._show("making objects and tokens", count, wanted)
        return empty + names[old.rings :] if cap else []

    def _reach(self, state: DesiredState, patience: float, *, until_loss: bool) -> None:
        old, self._state = self._state, state
        joins, watchers = state.rings * state.members - old.rings * old.members, state.watchers - old.watchers
        self._crew.order(RampUp(state, time.monotonic() + _LEAD_SECONDS))
        done, moved_at = 0, time.monotonic()
        patience = max(patience, 2 / state.join_rate) if state.join_rate else patience
        while done < joins + watchers and time.monotonic() < moved_at + patience:
            self._show("joining", done, joins + watchers)
            time.sleep(_POLL_SECONDS)
            self._read()
            answers = self._crew.order(Poll(0))
            if until_loss and any(each.leases_lost for each in answers):
                break
            if done != (done := sum(each.done for each in answers)):
                moved_at = time.monotonic()
        self._rest("starting up", patience)

    def _uncap(self, patience: float) -> None:
        """The server may be overloaded by now. That is a result, so what it cannot take is left for later."""
        until = time.monotonic() + patience + _UNCAP_SECONDS_PER_RING * len(self._capped)
        while self._capped and time.monotonic() < until:
            path = f"{self._rings}/{self._capped[-1]}"
            try:
                self._target.cluster.merge(path, {"spec": {"maxSlicesPerMember": None}})
                self._capped.pop()
            except ClusterError as error:
                if 400 <= error.code < 500 and error.code != 429:
                    raise
                time.sleep(_POLL_SECONDS)

    def _hold(self, phase: Phase) -> None:
        start = time.monotonic() + _LEAD_SECONDS
        self._crew.order(HoldLoad(start, phase.hold))
        if phase.restart and (sandbox := self._target.sandbox):
            scrapes = self._target.scrape()
            name = next((name for name in scrapes if "\nvnodeslice_planner 1" in scrapes[name]), "server-0")
            self._show(f"restarting {name}", 0, phase.hold)
            sandbox.stop(name, grace_seconds=30 if phase.restart == "graceful" else 0)
            sandbox.restart(name, wait=False)
        for now in self._polls(start + phase.hold):
            self._crew.order(Poll(0))
            self._show("holding", now - start, phase.hold)

    def _rest(self, what: str, seconds: float) -> bool:
        """Wait for all that was due by now, and for every slice to be open."""
        state, since = self._state, time.monotonic()
        wanted = state.rings * state.slices if state.members else 0
        for _ in self._polls(since + seconds):
            answers = self._crew.order(Poll(since))
            opened = sum(each.open_slices for each in answers)
            if opened == wanted and not any(each.busy for each in answers):
                return True
            self._show(what, time.monotonic() - since, seconds)
        return False

    def _collect(self) -> tuple[dict[str, list[float]], dict[str, int], int]:
        durations: defaultdict[str, list[float]] = defaultdict(list)
        failures: Counter[str] = Counter()
        turns: list[SliceEvent] = []
        lost = 0
        for seen in filter(None, (answer.observations for answer in self._crew.order(Collect()))):
            for name, samples in seen.durations.items():
                durations[name] += samples
            failures.update(seen.failures)
            turns += seen.slice_events
            lost += seen.leases_lost
        return {**durations, **self._ledger.pauses(turns, time.monotonic())}, dict(failures), lost

    def _polls(self, until: float) -> Iterator[float]:
        while (now := time.monotonic()) < until:
            self._read()
            yield now
            time.sleep(max(0, min(_POLL_SECONDS, until - time.monotonic())))

    def _read(self) -> UsageSample:
        return self._meter.read(self._target.pids() | self._crew.pids())


def _until_done(count: Callable[[], int], wanted: int, what: str) -> Iterator[int]:
    last, changed_at = -1, time.monotonic()
    while (done := count()) < wanted:
        if done != last:
            last, changed_at = done, time.monotonic()
        elif time.monotonic() - changed_at > _STALLED_SECONDS:
            raise ToolError(
                f"making {what} has stood still for {_STALLED_SECONDS:g} s, at {done} of {wanted}"
            )
        yield done
        time.sleep(_POLL_SECONDS)


def _lags(scrapes: dict[str, str]) -> dict[tuple[str, float], float]:
    """By replica and bucket's bound, how many delays fell into that bucket and no lower one."""
    counts = {}
    for name, text in scrapes.items():
        lines = [line for line in text.splitlines() if line.startswith(("process_start_time", _LAG))]
        samples = [
            s for family in text_string_to_metric_families("\n".join(lines) + "\n") for s in family.samples
        ]
        started, below = [sample.value for sample in samples if sample.name != _LAG], 0.0
        for sample in samples:
            if sample.name == _LAG:
                counts[f"{name} {started}", float(sample.labels["le"])] = sample.value - below
                below = sample.value
    return counts


def _worst_lag(before: dict[tuple[str, float], float], after: dict[tuple[str, float], float]) -> float | None:
    bound = max((key[1] for key, count in after.items() if count > before.get(key, 0)), default=math.inf)
    return bound if bound < math.inf else None
