"""The current server takes over from a release's server: same command line, same etcd, same members.

The tests share one upgrade. Each of them changes only rings that no other test uses.
"""

import base64
import contextlib
import copy
import json
import shutil
from types import SimpleNamespace

import pytest

from tests.compatibility.comparison import breaking_changes
from tests.compatibility.http_surface import describe_metrics, describe_routes
from tests.compatibility.releases import PROGRAMS
from tests.compatibility.stored_objects import FINALIZER, StoredObjects
from tests.support import API, Api, wait_for
from vnodeslice_tools.demo.fleet import DemoFleet
from vnodeslice_tools.fleet.replicas import Fleet
from vnodeslice_tools.sandbox import Sandbox

SERVER = "server-0"


@contextlib.contextmanager
def released_sandbox(released, directory):
    """The release's own tools start the sandbox, so its server gets the flags of the release's manifests."""
    with Fleet(directory / "starter", directory / "sandbox" / "kubeconfig") as fleet:
        program = [PROGRAMS / "run_sandbox.py", directory / "sandbox"]
        assert fleet.launch("starter", *program, PYTHONPATH=released.pythonpath).receive() == "ready\n"
        with Sandbox.open(directory / "sandbox") as sandbox:
            released.assert_imported_by(sandbox.process(SERVER).pid)
            yield sandbox
    shutil.rmtree(sandbox.directory / "data")


def read_etcd(sandbox):
    """Return the value, revisions and lease of the format marker and each key of the namespace `stored`."""
    reply = json.loads(
        sandbox.etcdctl("etcd-0", "get", "--prefix", "/vnodeslice/", "--write-out=json").stdout
    )
    records = {base64.b64decode(record["key"]).decode(): record for record in reply["kvs"]}
    return {key: record for key, record in records.items() if "/stored/" in key or key.endswith("/format")}


def observe(sandbox, stored):
    with Api(sandbox, SERVER) as direct:

        def scrape_with_etcd():
            text = direct.get("/metrics").text
            return "vnodeslice_etcd_wal_fsync_duration_seconds_sum" in text and text

        return SimpleNamespace(
            routes=describe_routes(direct),
            objects=stored.read_all(),
            etcd=read_etcd(sandbox),
            metrics=describe_metrics(wait_for(scrape_with_etcd, "the server to scrape etcd", interval=0.5)),
        )


@pytest.fixture(scope="module")
def upgrade(released, current, tmp_path_factory):
    with (
        released_sandbox(released, tmp_path_factory.mktemp("upgrade")) as sandbox,
        Api(sandbox) as api,
        DemoFleet(sandbox, "live", objects=4, ring_spec={"slices": 8, "leaseDurationSeconds": 60}) as fleet,
    ):
        fleet.start("released", PYTHONPATH=released.pythonpath)
        fleet.start("current", PYTHONPATH=current.pythonpath)
        stored = StoredObjects(api, "stored")
        stored.create_all()
        fleet.settle()
        stored.report_load()
        wait_for(lambda: "HotSlice" in str(stored.read("rings/loaded")["status"]), "the load to be planned")
        before, live_slices = observe(sandbox, stored), fleet.slices()

        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", current.pythonpath)
            current.assert_imported_by(sandbox.restart(SERVER).pid)
        # This shows that the new planner is running, and gives the new server the same traffic to count.
        StoredObjects(api, "later").create_all()
        after = observe(sandbox, stored)
        yield SimpleNamespace(
            before=before, after=after, api=api, stored=stored, fleet=fleet, live_slices=live_slices
        )


def test_every_route_and_field_is_kept(upgrade):
    assert breaking_changes(upgrade.before.routes, upgrade.after.routes) == []


def test_a_changed_route_or_field_is_reported(upgrade):
    old = upgrade.before.routes[f"/openapi/v3{API}"]
    new = copy.deepcopy(old)
    (spec,) = (each for name, each in new["components"]["schemas"].items() if name.endswith(".RingSpec"))
    del new["paths"][f"{API}/namespaces/{{namespace}}/rings/{{name}}"]["patch"]
    del spec["properties"]["paused"]
    del spec["properties"]["shardBy"]["enum"]["UID"]
    spec["properties"]["slices"]["default"] = 128
    spec["properties"]["settleSeconds"]["type"] = "number"
    spec["properties"]["optional"] = {"type": "string"}
    spec["properties"]["region"] = {"type": "string", "required": True}
    assert [change.rpartition(" > ")[2] for change in breaking_changes(old, new)] == [
        "paused was removed",
        "region is new and required",
        "type changed from 'integer' to 'number'",
        "UID was removed",
        "default changed from 256 to 128",
        "patch was removed",
    ]


def test_every_metric_is_kept(upgrade):
    old = upgrade.before.metrics
    assert breaking_changes(old, upgrade.after.metrics) == []
    assert old["vnodeslice_ring_grants"]["labels"].keys() == {"ring_namespace", "ring", "cause"}
    assert [name for name, metric in old.items() if "_ring_" in name and not metric["labels"]] == []


def test_a_changed_metric_is_reported():
    old = describe_metrics('# TYPE a gauge\na{stage="open",ring="x"} 1\n# TYPE b gauge\nb 1\n')
    new = describe_metrics('# TYPE a_total counter\na_total{stage="opened"} 1\n# TYPE c gauge\nc 1\n')
    assert breaking_changes(old, new) == [
        "a > labels > ring was removed",
        "a > labels > stage > open was removed",
        "a > type changed from 'gauge' to 'counter'",
        "b was removed",
    ]


def test_stored_objects_are_read_back_unchanged(upgrade):
    before, after = upgrade.before, upgrade.after
    assert base64.b64decode(before.etcd["/vnodeslice/format"]["value"]) == b"1"
    assert len(before.etcd) == 1 + sum(map(len, before.objects.values())) == 1 + 4 + 5 + 14
    assert breaking_changes(comparable(before.objects), comparable(after.objects)) == []


def test_the_upgrade_writes_no_member_and_no_slice(upgrade):
    before, after = upgrade.before.etcd, upgrade.after.etcd
    assert after.keys() == before.keys()
    assert [key for key in before if after[key] != before[key] and "/rings/" not in key] == []


def comparable(objects):
    """The message of a Ring's condition is prose. A new planner may reword it, and so write the Ring.

    Conditions are a map by type, to which a new planner may add.
    """
    objects = copy.deepcopy(objects)
    for ring in objects["rings"]:
        del ring["metadata"]["resourceVersion"]
        for condition in ring["status"]["conditions"]:
            condition.pop("message", None)
        ring["status"]["conditions"] = {each["type"]: each for each in ring["status"]["conditions"]}
    return {f"{plural}/{item['metadata']['name']}": item for plural in objects for item in objects[plural]}


def test_the_stored_objects_use_every_field(upgrade):
    """A field that no stored object sets could be lost in an upgrade without any test failing."""
    schemas = upgrade.before.routes[f"/openapi/v3{API}"]["components"]["schemas"]
    text = json.dumps(upgrade.before.objects)
    stored_types = ("RingSpec", "RingStatus", "MemberSpec", "MemberStatus", "MemberLoad", "SliceLoad")
    stored_types += ("SliceSpec", "SliceStatus", "Holder")
    schemas = [schema for name, schema in schemas.items() if name.rpartition(".")[2] in stored_types]
    assert len(schemas) == len(stored_types)
    fields = {field for schema in schemas for field in schema["properties"]}
    fields |= {"labels", "annotations", "finalizers", "ownerReferences", "managedFields", "deletionTimestamp"}
    # A load report is truncated only beyond 512 slices.
    assert {field for field in fields if f'"{field}":' not in text} == {"truncated"}


def test_handoffs_in_progress_finish_with_higher_epochs(upgrade):
    stored = upgrade.stored
    highest = max(vslice["status"]["epoch"] for vslice in upgrade.before.objects["virtualnodeslices"])
    moving = [
        vslice["metadata"]["name"] for vslice in stored.slices("moving") if "target" in vslice["status"]
    ]

    status = stored.heartbeat("new", ready=stored.slices("moving", "Warming"))
    assert (status["phase"], status["leaseDurationSeconds"]) == ("Active", 3600)
    stored.heartbeat("old", released=stored.slices("moving", "Draining"))
    stored.wait_for_phases("moving", Active=8)

    statuses = [stored.read(f"virtualnodeslices/{name}")["status"] for name in moving]
    assert [(each["owner"]["identity"], each["epoch"] > highest) for each in statuses] == [("new", True)] * 3
    pinned = stored.read("virtualnodeslices/moving-00007")
    assert pinned["spec"]["pinnedTo"] == pinned["status"]["owner"]["identity"] == "old"


def test_field_managers_still_own_their_fields(upgrade):
    reply = upgrade.stored.apply("rings", "Ring", "moving", "someone-else", {"maxSlicesPerMember": 7})
    assert reply.status_code == 409
    assert "operator" in reply.json()["message"]


def test_a_deletion_in_progress_finishes(upgrade):
    api, stored = upgrade.api, upgrade.stored
    assert stored.read("members/leaving")["status"]["phase"] == "Leaving"
    stored.heartbeat("leaving", stopped=True)
    wait_for(lambda: not stored.slices("deleted"), "the slices to be deleted")
    assert FINALIZER in stored.read("rings/deleted")["metadata"]["finalizers"]

    finalizers = [
        name for name in stored.read("rings/deleted")["metadata"]["finalizers"] if name != FINALIZER
    ]
    api.merge(f"{stored.path}/rings/deleted", {"metadata": {"finalizers": finalizers}})
    wait_for(lambda: api.get(f"{stored.path}/rings/deleted").status_code == 404, "the Ring to be deleted")


def test_members_of_both_versions_keep_their_slices_through_the_upgrade(upgrade, released, current):
    fleet = upgrade.fleet
    fleet.settle()
    assert fleet.slices() == upgrade.live_slices
    assert fleet.verdict().findings == []
    released.assert_imported_by(fleet.replicas["released"].process.pid)
    current.assert_imported_by(fleet.replicas["current"].process.pid)
