"""From what is known of one key to the likeliest reason why it is not being reconciled. Pure."""

from dataclasses import dataclass

from msgspec import Struct

from vnodeslice_tools._text import table
from vnodeslice_tools.shipped import Manifest

_MAX_ERROR_LENGTH = 200


class _Member(Struct, rename="camel"):
    name: str
    registered: bool
    deadline_seconds: float
    waiting: str


class _Gate(Struct):
    open: bool
    stage: str | None
    token: int | None
    reason: str


class _Barrier(Struct):
    resource: str
    warm: bool
    fresh: bool
    error: str


class _Queue(Struct, rename="camel"):
    name: str
    cached: bool
    queue_depth: int
    state: str
    due_seconds: float | None
    failures: int
    last_error: str


class Page(Struct):
    """A health port's answer on a key."""

    key: str
    member: _Member
    gate: _Gate
    barrier: list[_Barrier]
    controllers: list[_Queue]


@dataclass(kw_only=True)
class Case:
    ring: Manifest
    key: str
    hash: str
    slice_name: str
    piece: Manifest | None
    owner: Manifest | None = None
    """The Member, if the slice names one and it is still there."""
    address: str = ""
    page: Page | None = None
    silence: str = ""
    """Why the address gave no page."""

    @property
    def status(self) -> Manifest:
        return self.piece["status"] if self.piece else {}


def likely_cause(case: Case) -> str:
    """One sentence."""
    if case.owner is None:
        return f"Nobody works on it: {_unowned(case)}."
    owner, spec = case.owner["spec"]["identity"], case.ring["spec"]
    if case.owner["status"]["phase"] == "Evicted":
        return f"{owner} was evicted for holding on to a slice, and the key moves once its lease has run out."
    if case.status["phase"] == "Draining":
        target = case.status.get("target", {}).get("identity", "the next member that has room")
        if target == owner:
            owner, target = (case.status[role]["name"] for role in ("owner", "target"))
        return (
            f"Its slice is going from {owner} to {target}, and work resumes when {owner} has finished what "
            f"runs there, or is cancelled after {spec['drainTimeoutSeconds']} s."
        )
    if case.page is None:
        where = "its health port gave no answer" if case.address else "it has no health_port"
        return f"The ring shows nothing wrong, so look in the log of {owner}, as {where}."
    return f"{_at_the_gate(owner, case.page, case.status['epoch']) or _in_the_queue(owner, case, case.page)}."


def _unowned(case: Case) -> str:
    if holder := case.status.get("owner"):
        return f"its owner {holder['identity']} is gone, and the planner has yet to hand the slice on"
    conditions = case.ring["status"].get("conditions", [])
    reason = next((each["reason"] for each in conditions if each["type"] == "Ready"), "")
    return {
        "NoMembers": "the ring has no Active member with a weight above 0",
        "NoRoom": "every member is full, so add one or raise spec.maxSlicesPerMember",
        "Deleting": "the Ring is being deleted",
    }.get(reason, "its slice is waiting for the planner, and if that lasts, run `vnodeslice doctor`")


def _at_the_gate(owner: str, page: Page, epoch: int) -> str:
    if not page.member.registered or page.member.deadline_seconds <= 0:
        return f"{owner} has stopped all work, because it cannot renew its lease"
    if page.gate.token != epoch:
        return f"{owner} does not hold this epoch of the slice, so its watch lags or it has just given it up"
    if failing := next((each for each in page.barrier if each.error), None):
        effect = "its cache may be stale" if page.gate.open else "it waits at the freshness barrier"
        return f"{owner} cannot read {failing.resource}, so {effect} ({_brief(failing.error)})"
    if page.gate.stage == "opening":
        lagging = ", ".join(each.resource for each in page.barrier if not each.fresh) or "its resources"
        return f"{owner} waits at the freshness barrier until its cache of {lagging} has caught up"
    return "" if page.gate.open else f"{owner} admits no work on it: {page.gate.reason}"


def _in_the_queue(owner: str, case: Case, page: Page) -> str:
    if not page.controllers:
        return f"Nothing holds it up: {owner} owns it, and runs a loop of its own rather than a Controller"
    by_state = {queue.state: queue for queue in page.controllers}
    if queue := next((each for each in page.controllers if each.failures or each.state == "failed"), None):
        retry = "is being retried"
        if queue.state == "failed":
            retry = "is not retried until the object changes"
        elif queue.due_seconds is not None:
            retry = f"is retried in {queue.due_seconds:.1f} s"
        return f"Its reconcile fails on {owner} ({_brief(queue.last_error)}), and {retry}"
    if "running" in by_state:
        return f"It is being reconciled on {owner} now, and if that lasts, the handler is slow or stuck"
    if queue := by_state.get("queued"):
        return f"It waits for a free worker on {owner}, in a queue of {queue.queue_depth:,}"
    if queue := by_state.get("delayed"):
        return f"Nothing is wrong: {owner} reconciles it again in {queue.due_seconds or 0:.1f} s, as planned"
    if any(queue.cached for queue in page.controllers):
        return (
            f"Nothing is wrong, unless a predicate hides a change: {owner} has it, and has no work left on it"
        )
    if case.ring["spec"]["shardBy"] == "Namespace" and "/" not in case.key:
        return f"Nothing holds this namespace up on {owner}, so ask about one object, as NAMESPACE/NAME"
    if case.key.startswith("/"):
        return f"{owner} knows no cluster-scoped object of this name, so if it has a namespace, give that too"
    return f"{owner} knows no such object: it does not exist, or a selector or watch_namespace leaves it out"


def _brief(error: str) -> str:
    return error if len(error) <= _MAX_ERROR_LENGTH else f"{error[:_MAX_ERROR_LENGTH]}..."


def as_text(case: Case, cause: str) -> str:
    status, page = case.status, case.page
    pin = case.piece and case.piece["spec"].get("pinnedTo")
    scope = ", taken as cluster-scoped" if case.key.startswith("/") else ""
    rows = [
        ["Key:", f"{case.key}{scope} (hash {case.hash})"],
        ["Slice:", case.slice_name + (f", pinned to {pin}" if pin else "")],
        ["Phase:", status.get("phase", "not created yet")],
    ]
    if holder := status.get("owner"):
        rows.append(
            ["Owner:", f"{holder['name']}, {case.owner['status']['phase'] if case.owner else 'gone'}"]
        )
        rows.append(["Token:", str(status["epoch"])])
    else:
        rows.append(["Owner:", "none"])
    if target := status.get("target"):
        rows.append(["Target:", target["name"]])
    if case.owner and case.silence:
        port = case.owner["spec"].get("address", "").rpartition(":")[2]
        rows.append(["Health:", f"{case.address}: {case.silence}"])
        if port.isdigit():
            rows.append(["", f"From outside the cluster, port-forward to {port} and give --address."])
    if page:
        rows += [["Health:", case.address], *_page_rows(page)]
    return f"{table(rows)}\n\n{table([[cause]])}"


def _page_rows(page: Page) -> list[list[str]]:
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
