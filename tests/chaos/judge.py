"""Judges the members' work one round at a time, so that a run of any length takes bounded memory."""

import json
from collections import Counter, defaultdict
from dataclasses import replace

from vnodeslice_tools.history import check

_WAKING_SECONDS = 1


class Judge:
    def __init__(self, ledger):
        self.counts = Counter()
        self._ledger, self._offset = ledger, 0
        self._fences = {}  # the highest token in the ledger, for each key
        self._counted = {}  # the token of the last handoff that was counted, for each key
        self._carried = []

    def read_ledger(self):
        """The ledger stands for an outside store: in order of arrival, it refuses a token below its highest.

        Returns the writes that it, and that the gate, refused, as (key, member, token). Call it before the
        members' records are read, so that those include the work that made each entry.
        """
        refused = {"write": Counter(), "gate refused": Counter()}
        with self._ledger.open("rb") as file:
            file.seek(self._offset)
            while (line := file.readline()).endswith(b"\n"):
                self._offset += len(line)
                what, key, member, token = json.loads(line)
                if what == "write" and token >= self._fences.get(key, 0):
                    self._fences[key] = token
                else:
                    refused[what][key, member, token] += 1
        return refused["write"], refused["gate refused"]

    def judge(self, ended, running, freezes, refusals, settled):
        """`ended` is the work that has ended since the last call. Returns the violations."""
        works = [*self._carried, *ended, *running]
        verdict = check(works, freezes=[_with_waking(freeze, works) for freeze in freezes], settled=settled)
        late = {(work.key, work.member, work.token) for work in verdict.woke_late}
        by_ledger, by_gate = refusals
        self.counts.update(
            {
                "reconciles": len(ended),
                "gated writes": sum(len(work.writes) for work in ended),
                "handoffs": sum(map(self._is_new_handoff, verdict.handoffs)),
                "handlers that woke late": len(verdict.woke_late),
                "their gated writes refused": sum(by_gate[each] for each in late),
                "their token-checked writes refused": sum(by_ledger[each] for each in late),
            }
        )
        woke_late = set(verdict.woke_late)
        self._carried = _context([work for work in [*self._carried, *ended] if work not in woke_late])
        # This needs no clock: only a member that was frozen may reach the ledger after its successor.
        return [str(finding) for finding in verdict.findings] + [
            f"a former owner was still at work: {key!r}: the ledger refused {member!r} (token {token})"
            for key, member, token in sorted(by_ledger.keys() - late)
        ]

    def _is_new_handoff(self, handoff):
        """A slice has one busy key, so this counts slices that went from work under one token to the next."""
        key, token = handoff.after.key, handoff.after.token
        if "/busy-" not in key or token <= self._counted.get(key, 0):
            return False
        self._counted[key] = token
        return True


def _with_waking(freeze, works):
    """One handler may be frozen after the gate has let it through, and before it has noted its start."""
    waking = [
        work.start
        for work in works
        if work.member == freeze.member and freeze.end < work.start < freeze.end + _WAKING_SECONDS
    ]
    return replace(freeze, end=min(waking, default=freeze.end))


def _context(works):
    """All that later work is held against: each key's last work, highest token, newest write and read."""
    by_key = defaultdict(list)
    for work in works:
        by_key[work.key].append(work)
    measures = (
        lambda work: work.end,
        lambda work: (work.token, work.end),
        lambda work: max((write.version for write in work.writes), default=0),
        lambda work: (work.finished, work.read),
    )
    return list({max(own, key=measure) for own in by_key.values() for measure in measures})
