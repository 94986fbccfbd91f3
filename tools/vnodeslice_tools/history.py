"""Checks a history of work: no key is worked on by two members at once, and none is forgotten.

The checker does no I/O, and works for real processes and simulations alike. All times must come from one
clock, and the versions of each key must come from one store, in which they only increase.
"""

import bisect
import enum
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class AckedWrite:
    """A write that the store acknowledged. Rejected writes are not recorded."""

    version: int
    began: float  # the time just before the member checked its gate
    acknowledged: float
    gated: bool = True  # False if the write bypasses the gate, and only the store checks its token


@dataclass(frozen=True, slots=True)
class WatchedRead:
    """A read with `watch=True`. The key must run again whenever its answer changes."""

    query: str
    answer: Mapping[str, int]  # the version of each object that it returned


@dataclass(frozen=True, slots=True)
class Work:
    """One run of a handler, or one `hold` block."""

    key: str
    member: str
    token: int
    start: float
    end: float  # for a killed process, when its death was confirmed; infinity if still running
    read: int | None = None  # the version of the object that the handler received, if known
    writes: tuple[AckedWrite, ...] = ()
    finished: bool = True  # False if it failed, was cancelled, was killed or still runs
    watched: tuple[WatchedRead, ...] = ()


@dataclass(frozen=True, slots=True)
class Freeze:
    """An interval in which a member's process was paused. It may resume in the middle of a handler."""

    member: str
    start: float
    end: float


@dataclass(frozen=True)
class Settled:
    """The state after the faults have stopped and the ring has had time to recover."""

    versions: Mapping[str, int]  # the latest version of each key that exists
    owners: Mapping[str, str]  # the owner of each key that has a live one
    caches: Mapping[str, Mapping[str, int]]  # the cached versions of each member whose cache is readable
    answers: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # what each watched read gives now


class Kind(enum.Enum):
    OVERLAP = "two members on one key at once"
    TOKEN_WENT_BACK = "a token went back"
    TOKEN_SHARED = "two members shared a token"
    MISSED_WRITE = "a new owner missed an acknowledged write"
    STALE_WRITE = "a former owner's write was accepted"
    UNOWNED = "a key has no owner"
    UNRECONCILED = "a key's last change was never reconciled"
    CACHE_DIFFERS = "a cache differs from the server"


@dataclass(frozen=True)
class Finding:
    kind: Kind
    key: str
    detail: str

    def __str__(self) -> str:
        return f"{self.kind.value}: {self.key!r}: {self.detail}"


@dataclass(frozen=True)
class Handoff:
    """The last work on a key under one token, and the first work under the next."""

    before: Work
    after: Work

    @property
    def pause(self) -> float:
        return self.after.start - self.before.end


@dataclass(frozen=True)
class Verdict:
    findings: list[Finding]  # empty if no guarantee was violated
    woke_late: list[Work]  # work that a freeze carried past its ownership; its writes are still checked
    handoffs: list[Handoff]

    def of(self, *kinds: Kind) -> list[Finding]:
        return [finding for finding in self.findings if finding.kind in kinds]


def check(
    history: Iterable[Work], *, freezes: Sequence[Freeze] = (), settled: Settled | None = None
) -> Verdict:
    """Check a history, given in any order. Without `settled`, only safety is checked, and not liveness."""
    by_key: defaultdict[str, list[Work]] = defaultdict(list)
    for work in history:
        if not work.start <= work.end:
            raise ValueError(f"{work} ends before it starts")
        by_key[work.key].append(work)
    frozen: defaultdict[str, list[Freeze]] = defaultdict(list)
    for freeze in freezes:
        frozen[freeze.member].append(freeze)

    verdict = Verdict([], [], [])
    for key in sorted(by_key):
        works = sorted(by_key[key], key=lambda work: (work.start, work.end, work.token))
        successors = _Successors(works)
        awake: list[Work] = []
        acknowledged: list[tuple[Work, AckedWrite]] = []
        for work in works:
            froze = _froze_at(work, frozen[work.member])
            late = froze <= successors.first_start(work.token) < work.end
            (verdict.woke_late if late else awake).append(work)
            # A write acknowledged after the freeze may miss the successor's barrier, so it need not be seen.
            acknowledged += [
                (work, write) for write in work.writes if not late or write.acknowledged <= froze
            ]
        verdict.findings.extend(_overlaps(awake))
        verdict.findings.extend(_tokens_that_went_back(awake))
        verdict.findings.extend(_shared_tokens(works))
        verdict.findings.extend(_missed_writes(awake, acknowledged))
        verdict.findings.extend(_stale_writes(works, successors))
        verdict.handoffs.extend(Handoff(a, b) for a, b in itertools.pairwise(awake) if a.token != b.token)
    if settled is not None:
        verdict.findings.extend(_forgotten(by_key, settled))
        verdict.findings.extend(_differing_caches(settled))
    return verdict


class _Successors:
    """Finds when a key was first worked on under a token higher than a given one."""

    def __init__(self, works: list[Work]) -> None:
        self._tokens: list[int] = []
        self._starts: list[float] = []
        for work in works:
            if not self._tokens or work.token > self._tokens[-1]:
                self._tokens.append(work.token)
                self._starts.append(work.start)

    def first_start(self, token: int) -> float:
        index = bisect.bisect_right(self._tokens, token)
        return self._starts[index] if index < len(self._starts) else math.inf


def _froze_at(work: Work, freezes: list[Freeze]) -> float:
    return min((f.start for f in freezes if f.start <= work.end and work.start <= f.end), default=math.inf)


def _who(work: Work) -> str:
    return f"{work.member!r} (token {work.token}, {work.start:.4f} to {work.end:.4f})"


def _overlaps(works: list[Work]) -> Iterator[Finding]:
    longest: dict[str, Work] = {}  # for each member, its running work that ends last
    for work in works:
        longest = {member: other for member, other in longest.items() if other.end > work.start}
        for other in longest.values():
            if other.member != work.member:
                yield Finding(Kind.OVERLAP, work.key, f"{_who(other)} and {_who(work)}")
        if work.member not in longest or work.end > longest[work.member].end:
            longest[work.member] = work


def _tokens_that_went_back(works: list[Work]) -> Iterator[Finding]:
    highest: Work | None = None
    for work in works:
        if highest is None or work.token > highest.token:
            highest = work
        elif work.token < highest.token:
            yield Finding(Kind.TOKEN_WENT_BACK, work.key, f"{_who(work)} after {_who(highest)}")


def _shared_tokens(works: list[Work]) -> Iterator[Finding]:
    holders: defaultdict[int, set[str]] = defaultdict(set)
    for work in works:
        holders[work.token].add(work.member)
    for token, members in holders.items():
        if len(members) > 1:
            yield Finding(Kind.TOKEN_SHARED, works[0].key, f"{sorted(members)} all used {token}")


def _missed_writes(works: list[Work], acknowledged: list[tuple[Work, AckedWrite]]) -> Iterator[Finding]:
    """An owner's reads may lag behind its own writes, but never behind writes under an earlier token."""
    pending = sorted(acknowledged, key=lambda pair: -pair[1].acknowledged)
    newest: dict[int, int] = {}  # for each token, the newest version acknowledged so far
    for work in works:
        while pending and pending[-1][1].acknowledged <= work.start:
            writer, write = pending.pop()
            newest[writer.token] = max(newest.get(writer.token, 0), write.version)
        due = max((version for token, version in newest.items() if token < work.token), default=0)
        if work.read is not None and work.read < due:
            yield Finding(Kind.MISSED_WRITE, work.key, f"{_who(work)} read version {work.read}, not {due}")


def _stale_writes(works: list[Work], successors: _Successors) -> Iterator[Finding]:
    """No write may pass the gate after a successor has started, or land on top of a successor's write."""
    highest_token = -1
    writes = [(write, work) for work in works for write in work.writes]
    for write, work in sorted(writes, key=lambda pair: pair[0].version):
        if work.token < highest_token:
            detail = f"{_who(work)} wrote version {write.version} over a write under token {highest_token}"
            yield Finding(Kind.STALE_WRITE, work.key, detail)
        elif write.gated and write.began > successors.first_start(work.token):
            detail = f"{_who(work)} passed the gate at {write.began:.4f}, after a new owner had begun"
            yield Finding(Kind.STALE_WRITE, work.key, detail)
        highest_token = max(highest_token, work.token)


def _forgotten(by_key: Mapping[str, list[Work]], settled: Settled) -> Iterator[Finding]:
    for key, version in sorted(settled.versions.items()):
        if key not in settled.owners:
            yield Finding(Kind.UNOWNED, key, "its slice has no live owner")
        reads = [work.read for work in by_key.get(key, ()) if work.finished and work.read is not None]
        if max(reads, default=-1) < version:
            last = f"the newest reconciled is {max(reads)}" if reads else "none was reconciled"
            yield Finding(Kind.UNRECONCILED, key, f"it is at version {version}, and {last}")
        finished = (work for work in by_key.get(key, ()) if work.finished)
        for read in max(finished, key=lambda work: work.start, default=Work(key, "", 0, 0, 0)).watched:
            if read.answer != (answer := settled.answers[read.query]):
                detail = f"its {read.query} now gives {dict(answer)}, and it last saw {dict(read.answer)}"
                yield Finding(Kind.UNRECONCILED, key, detail)


def _differing_caches(settled: Settled) -> Iterator[Finding]:
    for member, cache in sorted(settled.caches.items()):
        due = {key: version for key, version in settled.versions.items() if settled.owners.get(key) == member}
        for key in sorted(due.keys() | cache.keys()):
            if cache.get(key) != due.get(key):
                detail = (
                    f"{member!r} holds {cache.get(key, 'nothing')}, and should hold {due.get(key, 'nothing')}"
                )
                yield Finding(Kind.CACHE_DIFFERS, key, detail)
