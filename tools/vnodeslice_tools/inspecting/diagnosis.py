"""Works out the most likely reason why a key is not being reconciled. This module does no I/O."""

from dataclasses import dataclass

from msgspec import Struct

from vnodeslice._api.kinds import MAX_TEXT_LENGTH, FailingKey, MemberHealth, UnopenedSlice
from vnodeslice._kube.errors import printable
from vnodeslice_tools._text import table
from vnodeslice_tools.health import health_of, retry_command, true_condition
from vnodeslice_tools.shipped import Manifest, condition

_MAX_ERROR_LENGTH = 200


class _MemberSection(Struct, rename="camel"):
    name: str
    registered: bool
    deadline_seconds: float
    waiting: str


class _GateSection(Struct):
    open: bool
    stage: str | None
    token: int | None
    reason: str


class _BarrierSection(Struct):
    resource: str
    warm: bool
    fresh: bool
    error: str


class _QueueSection(Struct, rename="camel"):
    name: str
    cached: bool
    queue_depth: int
    state: str
    due_seconds: float | None
    failures: int
    last_error: str


class KeyPage(Struct):
    """The response of a member's health port to `/key`."""

    key: str
    member: _MemberSection
    gate: _GateSection
    barrier: list[_BarrierSection]
    controllers: list[_QueueSection]


@dataclass(kw_only=True)
class KeyFacts:
    ring: Manifest
    key: str
    object_key: str
    """The key as NAMESPACE/NAME, as in a member's report. On a UID ring, `key` is the uid."""
    hash: str
    slice_name: str
    vslice: Manifest | None
    owner: Manifest | None = None
    """The owner's Member object, if the slice has an owner that still exists."""
    address: str = ""
    page: KeyPage | None = None
    health_error: str = ""
    """The reason why `page` could not be fetched from the address."""

    @property
    def status(self) -> Manifest:
        return self.vslice["status"] if self.vslice else {}

    @property
    def deferred(self) -> bool:
        return bool(self.status.get("phase") == "Draining" and self.status.get("deferrable"))

    @property
    def members_differ(self) -> str:
        return str(true_condition(self.ring, "MembersDiffer").get("message", ""))

    @property
    def health(self) -> MemberHealth:
        """The owner's latest report, which can be 15 s older than `page`."""
        return health_of(self.owner) if self.owner else MemberHealth()

    @property
    def unopened(self) -> UnopenedSlice | None:
        ours = (self.slice_name, self.status.get("epoch"))
        return next((each for each in self.health.unopened if (each.slice, each.epoch) == ours), None)

    @property
    def failing(self) -> FailingKey | None:
        """The owner's report on this key or, if the key is a namespace, on any key in it."""
        whole_namespace = self.ring["spec"]["shardBy"] == "Namespace" and "/" not in self.key
        for each in self.health.failing:
            if _stands_for(each.key, self.object_key) or (
                whole_namespace and each.key.startswith(f"{self.key}/")
            ):
                return each
        return None


def _stands_for(reported: str, key: str) -> bool:
    """In a Member's status, a key has its control characters escaped, and a long key is cut short."""
    if len(reported) == MAX_TEXT_LENGTH and reported.endswith("..."):
        return printable(key).startswith(reported.removesuffix("..."))
    return reported == printable(key)


def likely_cause(facts: KeyFacts) -> str:
    """Return the most likely cause, and then whatever else affects the key, ready to print."""
    if facts.owner is None:
        return f"No member is working on this key: {_unowned_cause(facts)}."
    owner = facts.owner["spec"]["identity"]
    if facts.owner["status"]["phase"] == "Evicted":
        return f"{owner} was evicted for not releasing a slice. The key moves when its lease expires."
    if facts.status["phase"] == "Draining" and not facts.deferred:
        source, target = _ends_of_move(owner, facts)
        return (
            f"Its slice is moving from {source} to {target}. Work resumes when the reconciles on {source} "
            f"have finished, or are cancelled after {facts.ring['spec']['drainTimeoutSeconds']} s."
        )
    if facts.page is None:
        cause = _reported_cause(owner, facts) or _no_known_cause(owner, facts)
    else:
        cause = (
            _gate_cause(owner, facts.page, facts.status["epoch"])
            or _stall_cause(owner, facts.health)
            or _queue_cause(owner, facts, facts.page)
        )
    return " ".join([f"{cause}.", *_circumstances(owner, facts)])


def _ends_of_move(owner: str, facts: KeyFacts) -> tuple[str, str]:
    target = facts.status.get("target", {}).get("identity", "the next member that has room")
    if target == owner:
        return facts.status["owner"]["name"], facts.status["target"]["name"]
    return owner, target


def _circumstances(owner: str, facts: KeyFacts) -> list[str]:
    notes = []
    if facts.deferred:
        source, target = _ends_of_move(owner, facts)
        notes.append(
            f"Its slice is moving from {source} to {target} as soon as no work runs in it. "
            "Its keys are served meanwhile, and the move is called off after "
            f"{facts.ring['spec']['balanceTimeoutSeconds']} s."
        )
    if facts.status.get("crashLoop"):
        notes.append(f"Owners of its slice keep dying, so the slice is being tested on {owner}.")
    if facts.members_differ:
        notes.append(f"The ring's members watch different things, so {owner} may not see this key at all.")
    return notes


def _reported_cause(owner: str, facts: KeyFacts) -> str:
    """Return what the owner's Member status says about the key."""
    health = facts.health
    if stalled := _stall_cause(owner, health):
        return stalled
    if unopened := facts.unopened:
        return f"{owner} was granted its slice, but has not opened it ({_truncate(unopened.cause)})"
    if failing := facts.failing:
        subject = "Its reconcile" if failing.key == facts.object_key else f"The reconcile of {failing.key}"
        return f"{subject} fails on {owner} ({_truncate(failing.error)})"
    if health.unopened_count > len(health.unopened):
        cause = f" ({_truncate(health.unopened[0].cause)})" if health.unopened else ""
        return f"{owner} has not opened {health.unopened_count:,} slices, which may include this one{cause}"
    if health.failing_watches:
        watch = health.failing_watches[0]
        return f"{owner} cannot read {watch.resource}, so its cache may be stale ({_truncate(watch.error)})"
    if health.backlog:
        return f"It may be waiting for a free worker on {owner}, in a queue of {health.queued:,}"
    if health.failing_count > len(health.failing):
        return f"{health.failing_count:,} keys fail on {owner}, which may include this one. Check its log"
    return ""


def _stall_cause(owner: str, health: MemberHealth) -> str:
    return health.stalled and f"{owner} reports that it is stalled ({_truncate(health.stalled)})"


def _no_known_cause(owner: str, facts: KeyFacts) -> str:
    reason = "its health port gave no answer" if facts.address else "it has no health_port"
    suspicious = facts.members_differ or facts.status.get("crashLoop")
    return (
        f"{'' if suspicious else 'The ring shows nothing wrong. '}Check the log of {owner}, because {reason}"
    )


def _unowned_cause(facts: KeyFacts) -> str:
    if holder := facts.status.get("owner"):
        return f"its owner {holder['identity']} is gone, and the planner has not reassigned the slice yet"
    if loop := facts.status.get("crashLoop"):
        command = retry_command(facts.ring["metadata"]["namespace"], facts.slice_name)
        if loop["state"] != "HeldBack":
            return (
                "members keep dying and its slice is a suspect, so it waits for its turn to be tested. "
                f"If they died for another reason, run `{command}`"
            )
        return (
            f"its slice is held back for {loop.get('delaySeconds', 0):,} s in all, as its owners keep dying. "
            "Their logs should show which object kills them. Fix or delete it, and then run "
            f"`{command}`"
        )
    reason = condition(facts.ring, "Ready").get("reason", "")
    return {
        "NoMembers": "the ring has no Active member with a weight above 0",
        "NoRoom": "every member is full, so add one or raise spec.maxSlicesPerMember",
        "Deleting": "the Ring is being deleted",
    }.get(reason, "its slice is waiting for the planner, so if this persists, run `vnodeslice doctor`")


def _gate_cause(owner: str, page: KeyPage, epoch: int) -> str:
    if not page.member.registered or page.member.deadline_seconds <= 0:
        return f"{owner} has stopped all work, because it cannot renew its lease"
    if page.gate.token != epoch:
        return f"{owner} does not hold this epoch of the slice: its watch lags, or it has just released it"
    if failing := next((each for each in page.barrier if each.error), None):
        effect = "its cache may be stale" if page.gate.open else "it waits at the freshness barrier"
        return f"{owner} cannot read {failing.resource}, so {effect} ({_truncate(failing.error)})"
    if page.gate.stage == "opening":
        lagging = ", ".join(each.resource for each in page.barrier if not each.fresh) or "its resources"
        return f"{owner} waits at the freshness barrier until its cache of {lagging} has caught up"
    return "" if page.gate.open else f"{owner} is not accepting work on this key: {page.gate.reason}"


def _queue_cause(owner: str, facts: KeyFacts, page: KeyPage) -> str:
    if not page.controllers:
        return f"Nothing is blocking this key: {owner} owns it, and runs its own loop instead of a Controller"
    by_state = {queue.state: queue for queue in page.controllers}
    if queue := next((each for each in page.controllers if each.failures or each.state == "failed"), None):
        retry = "is being retried"
        if queue.state == "failed":
            retry = "is not retried until the object changes"
        elif queue.due_seconds is not None:
            retry = f"is retried in {queue.due_seconds:.1f} s"
        return f"Its reconcile fails on {owner} ({_truncate(queue.last_error)}), and {retry}"
    if "running" in by_state:
        return f"It is being reconciled on {owner} now. If this persists, the handler is slow or stuck"
    if queue := by_state.get("queued"):
        return f"It is waiting for a free worker on {owner}, in a queue of {queue.queue_depth:,}"
    if "waiting" in by_state:
        return (
            f"It is queued on {owner}, and waits for its slice to move, for work on an earlier object of "
            "this name to end, or for a new informer to fill"
        )
    if queue := by_state.get("delayed"):
        return (
            f"Nothing is wrong: {owner} reconciles it again in {queue.due_seconds or 0:.1f} s, as scheduled"
        )
    if any(queue.cached for queue in page.controllers):
        return f"Nothing is wrong, unless a predicate hides a change: {owner} has it cached, and not queued"
    if facts.ring["spec"]["shardBy"] == "Namespace" and "/" not in facts.key:
        if failing := facts.failing:
            return f"The reconcile of {failing.key} fails on {owner} ({_truncate(failing.error)})"
        return f"Nothing is blocking this namespace on {owner}. Ask about one object, as NAMESPACE/NAME"
    if facts.key.startswith("/"):
        return f"{owner} has no cluster-scoped object with this name. If it is namespaced, use NAMESPACE/NAME"
    return f"{owner} has no such object: it does not exist, or a selector or watch_namespace excludes it"


def _truncate(error: str) -> str:
    return error if len(error) <= _MAX_ERROR_LENGTH else f"{error[:_MAX_ERROR_LENGTH]}..."


def as_text(facts: KeyFacts, cause: str) -> str:
    status, page = facts.status, facts.page
    pin = facts.vslice and facts.vslice["spec"].get("pinnedTo")
    scope = ", taken as cluster-scoped" if facts.key.startswith("/") else ""
    rows = [
        ["Key:", f"{facts.key}{scope} (hash {facts.hash})"],
        ["Slice:", facts.slice_name + (f", pinned to {pin}" if pin else "")],
        ["Phase:", status.get("phase", "not created yet") + ", still serving its keys" * facts.deferred],
    ]
    if holder := status.get("owner"):
        rows.append(
            ["Owner:", f"{holder['name']}, {facts.owner['status']['phase'] if facts.owner else 'gone'}"]
        )
        rows.append(["Token:", str(status["epoch"])])
    else:
        rows.append(["Owner:", "none"])
    if target := status.get("target"):
        rows.append(["Target:", target["name"]])
    rows += _problem_rows(facts)
    if facts.owner and facts.health_error:
        port = facts.owner["spec"].get("address", "").rpartition(":")[2]
        rows.append(["Health:", f"{facts.address}: {facts.health_error}"])
        if port.isdigit():
            rows.append(["", f"From outside the cluster, port-forward to {port} and give --address."])
    if page:
        rows += [["Health:", facts.address], *_page_rows(page)]
    return f"{table(rows)}\n\n{table([[cause]])}"


def _problem_rows(facts: KeyFacts) -> list[list[str]]:
    rows, health = [], facts.health
    if loop := facts.status.get("crashLoop"):
        rows.append(["Crash loop:", f"{loop['state']}, deaths in a row: {loop.get('deaths', 0)}"])
    if health.stalled:
        rows.append(["Stalled:", health.stalled])
    if unopened := facts.unopened:
        rows.append(["Not open:", unopened.cause])
    rows += [["Cannot read:", f"{each.resource}: {each.error}"] for each in health.failing_watches]
    if facts.page is None and (failing := facts.failing):
        rows.append(["Failing:", f"{failing.controller}: {failing.error}"])
    if facts.members_differ:
        rows.append(["Members differ:", facts.members_differ])
    return rows


def _page_rows(page: KeyPage) -> list[list[str]]:
    rows = [["Gate:", "open" if page.gate.open else f"closed: {page.gate.reason}"]]
    for each in page.barrier:
        state = "fresh" if each.fresh else "warm, not yet proved fresh" if each.warm else "cold"
        rows.append(["Barrier:", f"{each.resource}: {state}" + (f"; {each.error}" if each.error else "")])
    for queue in page.controllers:
        parts = [
            queue.state,
            "cached" if queue.cached else "not cached",
            f"{queue.queue_depth:,} keys queued",
        ]
        if queue.failures:
            parts.append(f"failures in a row: {queue.failures}")
        rows.append(["Queue:", f"{queue.name}: {', '.join(parts)}"])
        if queue.last_error:
            rows.append(["Last error:", queue.last_error])
    return rows
