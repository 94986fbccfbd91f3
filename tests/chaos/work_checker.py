"""Checks the members' work one round at a time, so that a run of any length takes bounded memory."""

import json
from collections import Counter, defaultdict
from dataclasses import replace

from vnodeslice_tools.history import check

_WAKING_SECONDS = 1


class WorkChecker:
    def __init__(self, ledger):
        self.counts = Counter()
        self._ledger, self._offset = ledger, 0
        self._fences = {}  # Each key maps to its highest token in the ledger.
        self._counted = {}  # Each key maps to the token of the last handoff that was counted.
        self._carried = []

    def read_ledger(self):
        """The ledger models an external store, which refuses a write with a lower token than it has seen.

        Returns the writes that the ledger refused and those that the gate refused, as (key, member, token).
        Call this before reading the members' records, so that they include the work behind each entry.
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

    def check(self, ended, running, freezes, refusals, settled):
        """Return the violations. `ended` is the work that has ended since the last call."""
        works = [*self._carried, *ended, *running]
        verdict = check(works, freezes=[_extended(freeze, works) for freeze in freezes], settled=settled)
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
        self._carried = _carry_over([work for work in [*self._carried, *ended] if work not in woke_late])
        # This check needs no clock: only a member that was frozen may reach the ledger after its successor.
        return [str(finding) for finding in verdict.findings] + [
            f"a former owner was still working: {key!r}: the ledger refused {member!r} (token {token})"
            for key, member, token in sorted(by_ledger.keys() - late)
        ]

    def _is_new_handoff(self, handoff):
        """Each slice has one busy key, so the handoffs of busy keys are the handoffs of slices."""
        key, token = handoff.after.key, handoff.after.token
        if "/busy-" not in key or token <= self._counted.get(key, 0):
            return False
        self._counted[key] = token
        return True


def _extended(freeze, works):
    """Extend a freeze to cover a handler that had passed the gate, but not yet recorded its start."""
    waking = [
        work.start
        for work in works
        if work.member == freeze.member and freeze.end < work.start < freeze.end + _WAKING_SECONDS
    ]
    return replace(freeze, end=min(waking, default=freeze.end))


def _carry_over(works):
    """Keep what later work is compared with: each key's last work, highest token, newest write and read."""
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
