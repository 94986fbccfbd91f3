"""A release's server can read what the current one stores, as it must beside it or after a rollback."""

import json
import os
import subprocess
import sys

from tests.support.model_pods import ModelPods
from tests.support.model_ring import deferring
from vnodeslice._api.kinds import FailingKey, Watches

DECODE = """
import json, sys
import vnodeslice_server
from vnodeslice_server.registry.members import MEMBERS
from vnodeslice_server.registry.rings import RINGS
from vnodeslice_server.registry.slices import SLICES
from vnodeslice_server.storage.records import Record

kinds = {each.stored.plural: each.stored for each in (MEMBERS, RINGS, SLICES)}
stored = json.load(sys.stdin)
entries = [kinds[key.split("/")[0]].decode(Record(key, value.encode(), 1)) for key, value in stored]
print(json.dumps([vnodeslice_server.__file__, [json.loads(entry.encoded)["status"] for entry in entries]]))
"""


def test_a_release_reads_the_same_owners_from_objects_with_newer_fields(released):
    model, pods = deferring(), ModelPods(slices=4)
    model.join("c", watches=Watches(fingerprint="1", items=["v1/pods"]), replaces="1234")
    model.report_health("a", failing=[FailingKey(key="ns/key")])
    model.delete_ring()
    model.step()
    pods.poison = {0}
    pods.run_until_held_back()
    stored = [(each.key, each.value.decode()) for each in model.etcd.log + pods.model.etcd.log if each.value]
    for field in ("deferrable", "defersMoves", "watches", "replaces", "health", "reason", "crashLoop"):
        assert any(f'"{field}":' in value for _, value in stored), field

    output = subprocess.check_output(
        [sys.executable, "-c", DECODE],
        input=json.dumps(stored),
        env=os.environ | {"PYTHONPATH": released.pythonpath},
        text=True,
    )
    origin, statuses = json.loads(output)
    assert origin.startswith(str(released.root))
    for (_, value), status in zip(stored, statuses, strict=True):
        expected = json.loads(value)["status"]
        for field in ("phase", "epoch", "owner", "target"):
            assert status.get(field) == expected.get(field)
