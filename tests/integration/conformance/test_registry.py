"""Tests the life cycle of objects: the scenarios of Kubernetes' generic registry, and server-owned fields."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integration.conformance.rings import (
    APPLY,
    HANDOVER,
    JSON_PATCH,
    MERGE_PATCH,
    STRATEGIC_PATCH,
    ring,
)
from tests.support import API, Api, wait_for
from vnodeslice._api.kinds import API_VERSION, RING_LABEL

KEEP = "example.com/keep"
LONG_LEASE = {"leaseDurationSeconds": 3600}


def patch(api, path, media_type, body, **params):
    params = {"fieldManager": "test", **params}
    return api.patch(path, data=json.dumps(body), headers={"Content-Type": media_type}, params=params)


def test_no_op_updates_write_nothing(api, rings):
    rings.create("web")
    assert patch(api, rings.at("web"), APPLY, ring("web")).ok
    live = rings.settled("web")
    redated = json.loads(re.sub(r'"time": "\d{4}', '"time": "2001', json.dumps(live)))
    assert redated != live
    with api.watch(rings.path, resourceVersion=live["metadata"]["resourceVersion"]) as events:
        replies = [
            api.put(rings.at("web"), json=live),
            api.put(rings.at("web"), json=redated),
            api.put(rings.at("web"), json={**live, "status": {"members": 9}}),
            patch(api, rings.at("web"), MERGE_PATCH, {"spec": {"paused": None}}),
            patch(api, rings.at("web"), STRATEGIC_PATCH, {}),
            patch(api, rings.at("web"), JSON_PATCH, []),
            patch(api, rings.at("web"), APPLY, ring("web")),
        ]
        assert [reply.json() for reply in replies] == [live] * len(replies)
        labelled = api.merge(rings.at("web"), {"metadata": {"labels": {"a": "b"}}})
        assert next(events) == {"type": "MODIFIED", "object": labelled}
    assert labelled["metadata"]["generation"] == 1


def test_applying_empty_values_again_writes_nothing(api, rings):
    config = ring("web", labels={}, finalizers=[])
    entries = patch(api, rings.at("web"), APPLY, config).json()["metadata"]["managedFields"]
    backdated = [{**entry, "time": "2001-01-01T00:00:00Z"} for entry in entries]
    api.merge(rings.at("web"), {"metadata": {"managedFields": backdated, "annotations": {"a": "change"}}})
    live = rings.settled("web")
    assert live["metadata"]["managedFields"][0]["time"].startswith("2001")
    assert patch(api, rings.at("web"), APPLY, config).json() == live


def test_a_refusal_carries_the_warnings_that_explain_it(api, rings):
    reply = api.post(f"{rings.base}/members", json={"metadata": {"name": "m"}, "spec": {"rign": "web"}})
    assert (reply.status_code, reply.headers["Warning"]) == (422, '299 - "unknown field \\"spec.rign\\""')


def test_a_repeated_owner_is_dropped_with_a_warning(api, rings):
    owner = {"apiVersion": "v1", "kind": "Secret", "name": "owner", "uid": "u"}
    reply = api.post(rings.path, json=ring("web", ownerReferences=[owner, owner]))
    assert reply.json()["metadata"]["ownerReferences"] == [owner]
    assert "duplicate entries" in reply.headers["Warning"]


@pytest.mark.parametrize(("prefix", "kept"), [("web-", "web-"), ("w" * 80, "w" * 52)], ids=["short", "long"])
def test_generated_names(api, rings, prefix, kept):
    created = api.create(rings.path, ring("", generateName=prefix))
    assert re.fullmatch(kept + "[bcdfghjklmnpqrstvwxz2456789]{5}", created["metadata"]["name"])
    assert api.create(rings.path, ring("given", generateName=prefix))["metadata"]["name"] == "given"


def test_a_finalizer_keeps_a_deleted_object_until_it_is_removed(api, rings):
    rings.create("web", finalizers=[KEEP])
    marked = api.delete(rings.at("web"))
    metadata = marked.json()["metadata"]
    assert (marked.status_code, metadata["generation"], metadata["deletionGracePeriodSeconds"]) == (200, 2, 0)
    kept = rings.handed_over("web")
    again = api.delete(rings.at("web")).json()["metadata"]
    assert (again["deletionTimestamp"], again["generation"]) == (metadata["deletionTimestamp"], 2)
    assert api.post(rings.path, json=ring("web")).json()["message"].startswith("object is being deleted: ")
    more = {"metadata": {"finalizers": [KEEP, "example.com/more"]}}
    assert patch(api, rings.at("web"), MERGE_PATCH, more).status_code == 422

    with api.watch(rings.path, resourceVersion=kept["metadata"]["resourceVersion"]) as events:
        answer = api.merge(rings.at("web"), {"metadata": {"finalizers": None, "labels": {"never": "stored"}}})
        assert answer["metadata"]["labels"] == {"never": "stored"}
        event = next(event for event in events if event["type"] == "DELETED" or "never" in json.dumps(event))
    assert event["type"] == "DELETED"
    assert event["object"]["metadata"]["finalizers"] == [KEEP]
    assert "labels" not in event["object"]["metadata"]


@pytest.mark.parametrize(
    ("had", "options", "code", "expected"),
    [
        ([], {}, 200, []),
        (["orphan"], {}, 200, ["orphan"]),
        (["foregroundDeletion"], {"propagationPolicy": "Orphan"}, 200, ["orphan"]),
        (["orphan"], {"propagationPolicy": "Foreground"}, 200, ["foregroundDeletion"]),
        (["orphan"], {"propagationPolicy": "Background"}, 200, []),
        ([], {"orphanDependents": True}, 200, ["orphan"]),
        (["orphan"], {"orphanDependents": False}, 202, []),
    ],
)
def test_deletion_propagation(api, rings, had, options, code, expected):
    api.create(rings.path, ring("web", finalizers=[KEEP, *had]))
    reply = api.delete(rings.at("web"), json=options)
    assert reply.status_code == code
    assert reply.json()["metadata"]["finalizers"] == [KEEP, *expected, HANDOVER]


def test_delete_collection_takes_selectors_and_one_page(api, rings):
    for name in "abcd":
        api.create(rings.path, ring(name, labels={"selected": str(name != "b").lower()}))

    def delete(**params):
        return [item["metadata"]["name"] for item in api.delete(rings.path, params=params).json()["items"]]

    assert delete(dryRun="All") == ["a", "b", "c", "d"]
    assert delete(labelSelector="selected=true", limit=2) == ["a", "c"]
    wait_for(lambda: rings.names() == ["b", "d"], "the deleted rings to be removed")


def test_a_replica_checks_preconditions_against_what_the_other_just_wrote(sandbox, api, rings):
    rings.create("web")
    with Api(sandbox, "server-0") as first, Api(sandbox, "server-1") as second:
        for turn in range(10):
            written = first.merge(rings.at("web"), {"metadata": {"labels": {"turn": str(turn)}}})
            written["metadata"]["labels"]["turn"] = "answered"
            assert second.put(rings.at("web"), json=written).status_code == 200
            stale = {"preconditions": {"resourceVersion": written["metadata"]["resourceVersion"]}}
            assert first.put(rings.at("web"), json=written).status_code == 409
            assert first.delete(rings.at("web"), json=stale).status_code == 409
            assert first.delete(rings.at("web"), params=stale["preconditions"]).status_code == 409


def test_concurrent_patches_and_applies_all_take_effect(sandbox, api, rings):
    def write(number):
        with Api(sandbox, f"server-{number % 2}") as replica:
            config = ring("web", labels={f"applied-{number}": ""})
            code = patch(replica, rings.at("web"), APPLY, config, fieldManager=f"m{number}").status_code
            replica.merge(rings.at("web"), {"metadata": {"labels": {f"merged-{number}": ""}}})
            return code

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(write, range(8))) == [200] * 7 + [201]
    assert len(api.read(rings.at("web"))["metadata"]["labels"]) == 16


def test_no_write_changes_a_field_that_the_server_owns(api, rings):
    rings.create("web", LONG_LEASE)
    rings.join("web", "m")
    member, vslice = f"{rings.base}/members/m", f"{rings.base}/virtualnodeslices/web-00000"
    wait_for(lambda: api.read(vslice)["status"]["phase"] == "Active", "a grant")
    for path in (member, vslice):
        before = api.read(path)
        head = {"apiVersion": API_VERSION, "kind": before["kind"]}
        hostile = {
            "metadata": {"name": before["metadata"]["name"], "labels": {RING_LABEL: "other"}},
            "status": {"phase": "Pending", "epoch": 1, "owner": None, "registeredBy": "me"},
        }
        for media_type in (MERGE_PATCH, STRATEGIC_PATCH, APPLY):
            force = {"force": "true"} if media_type == APPLY else {}
            after = patch(api, path, media_type, head | hostile, **force).json()
            assert (after["status"], after["metadata"]["labels"]) == (before["status"], {RING_LABEL: "web"})
        for change in ({"spec": {"ring": "other"}}, {"metadata": {"finalizers": [KEEP]}}):
            assert patch(api, path, MERGE_PATCH, change).status_code == 422
    assert api.delete(vslice).status_code == 405
    assert api.post(f"{rings.base}/virtualnodeslices", json=api.read(vslice)).status_code == 405

    assert api.delete(rings.at("web")).ok
    wait_for(lambda: api.read(member)["status"]["phase"] == "Leaving", "the member to be asked to leave")
    for path in (rings.at("web"), member):
        stripped = api.merge(path, {"metadata": {"finalizers": None, "deletionTimestamp": None}})
        assert stripped["metadata"]["finalizers"] == [HANDOVER]
        assert "deletionTimestamp" in stripped["metadata"]


def test_a_slice_can_be_pinned_and_unpinned_by_apply(api, rings):
    rings.create("web")
    path = f"{rings.base}/virtualnodeslices/web-00000"
    spec = api.read(path)["spec"]
    config = {"apiVersion": API_VERSION, "kind": "VirtualNodeSlice", "metadata": {"name": "web-00000"}}
    assert patch(api, path, APPLY, config | {"spec": {"pinnedTo": "a"}}).json()["spec"] == spec | {
        "pinnedTo": "a"
    }
    assert patch(api, path, APPLY, config).json()["spec"] == spec


def test_a_terminating_namespace_accepts_heartbeats_but_no_new_objects(api, rings, namespace):
    missing = api.post(f"{API}/namespaces/no-such/rings", json=ring("web")).json()
    assert (missing["code"], missing["details"]["kind"]) == (404, "namespaces")
    rings.create("web", LONG_LEASE)
    uid = rings.join("web", "m")["metadata"]["uid"]
    assert api.delete(f"/api/v1/namespaces/{namespace}").ok

    def refusal():
        reply = api.post(rings.path, json=ring("late"), params={"dryRun": "All"})
        return reply.status_code == 403 and reply.json()

    assert wait_for(refusal, "a refusal")["details"]["causes"][0]["reason"] == "NamespaceTerminating"
    late = {"metadata": {"name": "late"}, "spec": {"ring": "web", "identity": "late"}}
    assert api.post(f"{rings.base}/members", json=late).status_code == 403
    heartbeat = api.create(f"{rings.base}/heartbeats", {"spec": {"member": {"name": "m", "uid": uid}}})
    assert heartbeat["status"]["phase"] == "Active"


def test_strategic_merge_patch_treats_metadata_as_a_built_in_kind_does(api, rings, namespace):
    def owner(uid, name="owner"):
        return {"apiVersion": "v1", "kind": "Secret", "name": name, "uid": uid}

    a, b, c, d = (f"example.com/{letter}" for letter in "abcd")
    metadata = {"labels": {"x": "1"}, "finalizers": [a, b], "ownerReferences": [owner("1"), owner("2")]}
    config_maps = f"/api/v1/namespaces/{namespace}/configmaps"
    api.create(config_maps, {"metadata": {"name": "web", **metadata}})
    api.create(rings.path, ring("web", **metadata))
    for change in [
        {"finalizers": [c]},
        {"finalizers": [b, d]},
        {"$setElementOrder/finalizers": [d, a]},
        {"$deleteFromPrimitiveList/finalizers": [b], "$setElementOrder/finalizers": [a, c, d]},
        {"ownerReferences": [owner("3"), {"uid": "1", "name": "renamed"}]},
        {"$setElementOrder/ownerReferences": [{"uid": "2"}, {"uid": "4"}], "ownerReferences": [owner("4")]},
        {"ownerReferences": [{"uid": "3", "$patch": "delete"}]},
        {"ownerReferences": [owner("5"), {"$patch": "replace"}]},
        {"labels": {"$patch": "replace", "y": "2"}},
        {"labels": {"$retainKeys": ["z"], "z": "3"}},
        {"labels": {"$patch": "delete"}, "finalizers": None},
    ]:
        ours, theirs = (
            patch(api, f"{path}/web", STRATEGIC_PATCH, {"metadata": change}).json()["metadata"]
            for path in (rings.path, config_maps)
        )
        assert [ours.get(key) for key in metadata] == [theirs.get(key) for key in metadata], change
