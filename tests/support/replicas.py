"""Runs replicas of a user's program as processes, and judges their work with the history checker."""

import json
import math
import time
from collections import defaultdict
from pathlib import Path

from tests.support.api import API
from tests.support.waiting import wait_for
from vnodeslice_tools.history import Settled, Work, check

_RECORDER = Path(__file__).with_name("recorded_program.py")


class Replicas:
    """`python` is the fixture, and `command` is a kubeconfig, a program and its arguments."""

    def __init__(self, api, python, folder, namespace, ring, *command):
        self.running = {}
        self._api, self._python, self._folder, self._command = api, python, folder, command
        self._ring = ring
        self._base = f"{API}/namespaces/{namespace}"
        self._all = {}
        self._ended_at = {}

    def start(self, count=1):
        kubeconfig, *program = self._command
        for _ in range(count):
            name = f"{self._ring}-{len(self._all)}"
            # With -P, the modules beside the recorder cannot hide others.
            process = self._python(kubeconfig, "-P", _RECORDER, self._folder / f"{name}.work", *program)
            self.running[name] = self._all[name] = process

    def wait_until_balanced(self):
        def balanced():
            assert all(process.poll() is None for process in self.running.values())
            status = self._api.read(f"{self._base}/rings/{self._ring}")["status"]
            true = {each["type"] for each in status.get("conditions", []) if each["status"] == "True"}
            return status["members"] == len(self.running) and {"Ready", "Balanced"} <= true

        wait_for(balanced, f"{len(self.running)} members to share the ring", timeout=90, interval=0.1)

    def busiest(self):
        """Return the running replica that was the last to work on the most keys."""
        owners = list(self._owners().values())
        return max(self.running, key=owners.count)

    def kill(self, name):
        self.running[name].kill()
        self.wait_for_exit(name, status=-9)

    def stop(self, *names):
        for name in names:
            self.running[name].terminate()
        self.wait_for_exit(*names)

    def wait_for_exit(self, *names, status=0):
        for name in names:
            assert self.running.pop(name).wait(60) == status
            self._ended_at[name] = time.monotonic()

    def complaints(self):
        """Return the warnings and errors that any replica has logged."""
        lines = (line for process in self._all.values() for line in process.output().splitlines())
        return [line for line in lines if any(word in line for word in ("WARNING", "ERROR", "Traceback"))]

    def history(self):
        works = []
        for name in self._all:
            runs = defaultdict(
                lambda name=name: {"end": self._ended_at.get(name, math.inf), "finished": False}
            )
            path = self._folder / f"{name}.work"
            for line in path.read_text().split("\n")[:-1] if path.exists() else ():
                number, fields = json.loads(line)
                runs[number] |= fields
            works += [Work(member=name, **fields) for fields in runs.values()]
        return works

    def wait_until_reconciled(self, objects):
        """Wait until a running replica has each object, and its generation has been reconciled."""
        metadata = [each["metadata"] for each in objects]
        generations = {f"{each.get('namespace', '')}/{each['name']}": each["generation"] for each in metadata}
        assert generations

        def nothing_forgotten():
            return not check(self.history(), settled=Settled(generations, self._owners(), {})).findings

        wait_for(nothing_forgotten, "the history checker to find every object reconciled", interval=0.2)

    def check_history(self):
        """Call this once all have ended. No key may have been on two replicas, and some must have moved."""
        verdict = check(self.history())
        assert verdict.findings == []
        assert verdict.handoffs

    def _owners(self):
        last = {work.key: work.member for work in sorted(self.history(), key=lambda work: work.start)}
        return {key: member for key, member in last.items() if member in self.running}
