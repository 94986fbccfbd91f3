"""Runs the commands of docs/guides/steering.md on real replicas, under the history checker."""

import os
import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest
import yaml

from tests.support import API, wait_for
from vnodeslice_tools.demo.fleet import DemoFleet
from vnodeslice_tools.demo.replica import RING

PAGE = (Path(__file__).parents[3] / "docs" / "guides" / "steering.md").read_text()
BLOCKS = re.findall(r"^```sh\n(.*?)^```", PAGE, re.M | re.S)


class Operator:
    def __init__(self, sandbox, api, fleet, folder):
        self.fleet, self._api = fleet, api
        self.helper, *self.remaining = BLOCKS
        config = yaml.safe_load(sandbox.kubeconfig.read_text())
        config["contexts"][0]["context"]["namespace"] = fleet.namespace
        (folder / "kubeconfig").write_text(yaml.safe_dump(config))
        self._environment = {
            "PATH": f"{sandbox.directory / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(folder),
            "KUBECONFIG": str(folder / "kubeconfig"),
            "RING": RING,
        }

    def next(self, expected):
        """Run the page's next code block, which must contain the expected text."""
        block = self.remaining.pop(0)
        assert expected in block
        return self.run(block)

    def run(self, block):
        command = ["bash", "-ec", self.helper + block]
        return subprocess.check_output(command, env=self._environment, text=True)

    def owners(self):
        statuses = (vslice["status"] for vslice in self.fleet.slices())
        return [s["owner"]["identity"] if s["phase"] == "Active" else s["phase"] for s in statuses]

    def wait_for_counts(self, **counts):
        wanted = {name.replace("_", "-"): count for name, count in counts.items()}
        wait_for(lambda: Counter(self.owners()) == wanted, f"the slices to be {wanted}")
        return self.owners()

    def condition(self, name):
        conditions = self._api.read(f"{API}/namespaces/{self.fleet.namespace}/rings/{RING}")["status"]
        return next(each for each in conditions["conditions"] if each["type"] == name)

    def wait_for_reason(self, name, reason):
        wait_for(lambda: self.condition(name)["reason"] == reason, f"{name} to say {reason}")


@pytest.fixture
def operator(sandbox, api, namespace, tmp_path):
    with DemoFleet(sandbox, namespace, objects=60, ring_spec={"slices": 100, "settleSeconds": 0}) as fleet:
        fleet.start("web-0")
        fleet.start("web-1")
        fleet.settle()
        yield Operator(sandbox, api, fleet, tmp_path)


def test_every_command_of_the_steering_guide_works_in_order(operator):
    weights(operator)
    pins(operator)
    pausing(operator)
    cap(operator)
    canary(operator)
    assert operator.remaining == []
    verdict = operator.fleet.verdict()
    assert verdict.findings == []
    assert len(verdict.handoffs) > len(operator.fleet.keys)
    assert "canary-0" in {handoff.after.member for handoff in verdict.handoffs}


def weights(operator):
    operator.next("300")
    operator.wait_for_counts(web_0=25, web_1=75)
    operator.next("web-1- 0")
    operator.wait_for_counts(web_0=100)
    operator.next("100")
    operator.wait_for_counts(web_0=50, web_1=50)


def pins(operator):
    if operator.owners()[7] == "web-1":
        operator.run(operator.remaining[0].replace("web-1", "web-0"))
        wait_for(lambda: operator.owners()[7] == "web-0", "the slice to be elsewhere")
    operator.next("web-1")
    wait_for(lambda: operator.owners()[7] == "web-1", "the slice to follow its pin")
    before = operator.wait_for_counts(web_0=50, web_1=50)
    operator.next("web-9")
    wait_for(lambda: "pinned" in operator.condition("Balanced")["message"], "the Ring to report the pin")
    assert "pinned to an identity that takes none, and so balanced as usual: 1" in operator.next("message")
    assert operator.owners() == before
    operator.next("null")
    wait_for(lambda: "pinned" not in operator.condition("Balanced")["message"], "the pin to be forgotten")


def pausing(operator):
    before = operator.owners()
    operator.next("true")
    operator.run("weigh web-1- 400")
    operator.wait_for_reason("Balanced", "Paused")
    assert operator.owners() == before
    operator.next("kubectl wait")
    assert Counter(operator.owners()) == {"web-0": 20, "web-1": 80}


def cap(operator):
    operator.next("60")
    operator.wait_for_counts(web_0=40, web_1=60)
    operator.fleet.terminate("web-1")
    operator.wait_for_counts(web_0=60, Pending=40)
    operator.wait_for_reason("Ready", "NoRoom")
    operator.next("null")
    operator.wait_for_counts(web_0=100)
    operator.fleet.start("web-2")
    operator.wait_for_counts(web_0=50, web_2=50)


def canary(operator):
    before = operator.owners()
    operator.next("true")
    operator.fleet.start("canary-0")
    operator.wait_for_reason("Balanced", "Paused")
    assert operator.owners() == before
    operator.next("canary- 11")
    wait_for(lambda: "canary-0" in operator.owners(), "the canary to get slices")
    operator.wait_for_reason("Balanced", "Even")
    assert Counter(operator.owners())["canary-0"] == 5
    operator.next("web- 0")
    operator.wait_for_counts(canary_0=100)
    operator.fleet.work()
    operator.next("canary- 0")
    assert operator.wait_for_counts(web_0=50, web_2=50) == before
