import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vnodeslice._api.kinds import API_VERSION, Ring
from vnodeslice_server.machinery import field_manager
from vnodeslice_server.machinery.errors import StatusError
from vnodeslice_server.machinery.patches import merge_patch
from vnodeslice_server.machinery.schema import schema_of

RING = schema_of(Ring)
EARLY, LATE = "2026-01-01T00:00:00Z", "2026-01-02T00:00:00Z"
LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


def ring(spec=None, **metadata):
    head = {"apiVersion": API_VERSION, "kind": "Ring", "metadata": {"name": "web", **metadata}}
    return head if spec is None else {**head, "spec": spec}


def apply(live, config, manager, *, force=False, now=EARLY):
    return field_manager.apply(RING, live, config, manager=manager, force=force, now=now)


def update(live, new, manager, now=EARLY):
    return field_manager.record_update(RING, live, new, manager=manager, now=now)


def owners(document):
    return {entry["manager"]: entry["fieldsV1"] for entry in document["metadata"].get("managedFields", [])}


def test_a_create_owns_all_but_identity_and_status():
    created = update(None, {**ring({"slices": 4}, uid="u", finalizers=["a"]), "status": {"members": 0}}, "a")
    assert created["metadata"]["managedFields"] == [
        {
            "manager": "a",
            "operation": "Update",
            "apiVersion": API_VERSION,
            "time": EARLY,
            "fieldsType": "FieldsV1",
            "fieldsV1": {
                "f:metadata": {"f:finalizers": {".": {}, 'v:"a"': {}}},
                "f:spec": {".": {}, "f:slices": {}},
            },
        }
    ]


def test_an_update_owns_the_fields_that_it_changes_and_releases_those_that_it_removes():
    live = apply(None, ring({"slices": 4, "paused": True, "settleSeconds": 1}), "a")
    updated = update(live, ring({"slices": 4, "paused": False}), "b")
    assert owners(updated) == {"a": {"f:spec": {"f:slices": {}}}, "b": {"f:spec": {"f:paused": {}}}}


def test_an_update_that_differs_only_in_timestamps_changes_nothing():
    live = update(None, ring({"slices": 4}), "a")
    assert update(live, update(None, ring({"slices": 4}), "a", LATE), "b", LATE) == live


@pytest.mark.parametrize("reset", [[], [{}]])
def test_a_reset_stops_tracking_until_the_next_apply(reset):
    live = update(update(None, ring({"slices": 4}), "a"), ring({"slices": 4}, managedFields=reset), "a")
    assert update(live, ring({"slices": 5}), "a") == ring({"slices": 5})
    with pytest.raises(StatusError, match="before-first-apply"):
        apply(live, ring({"slices": 5}), "b")


def test_sent_entries_are_honoured_unless_malformed():
    live = update(None, ring({"slices": 4}), "a")
    (entry,) = live["metadata"]["managedFields"]

    def send(**changes):
        return update(live, ring({"slices": 4}, managedFields=[{**entry, "manager": "b", **changes}]), "c")

    assert list(owners(send())) == ["b"]
    for step in ("x", "k:{", "k:1", 'v:"\\ud800"', "v:" + "[" * 5000):
        assert send(fieldsV1={"f:spec": {step: {}}}) == live
    assert send(operation="Other") == send(time="soon") == send(manager="\n") == send(fieldsV1=1) == live


def test_the_oldest_updaters_are_merged():
    live = update(None, ring({"slices": 4}), "m00")
    for n in range(1, 13):
        patched = merge_patch(live, {"metadata": {"labels": {f"l{n}": ""}}})
        live = update(live, patched, f"m{n:02}", f"2026-01-01T00:00:{n:02}Z")
    assert list(owners(live)) == ["ancient-changes", *(f"m{n:02}" for n in range(4, 13))]
    assert list(owners(live)["ancient-changes"]["f:metadata"]["f:labels"]) == [".", "f:l1", "f:l2", "f:l3"]


def test_a_conflict_names_each_field_and_force_takes_them():
    live = apply(update(None, ring({"slices": 4}), "a"), ring({"paused": True}), "b")
    config = ring({"slices": 5, "paused": False})
    with pytest.raises(StatusError) as raised:
        apply(live, config, "c")
    assert raised.value.code == 409
    assert raised.value.details["causes"] == [
        {
            "reason": "FieldManagerConflict",
            "message": f'conflict with "a" using {API_VERSION}',
            "field": ".spec.slices",
        },
        {"reason": "FieldManagerConflict", "message": 'conflict with "b"', "field": ".spec.paused"},
    ]
    forced = apply(live, config, "c", force=True)
    assert owners(forced) == {"a": {"f:spec": {}}, "c": {"f:spec": {"f:slices": {}, "f:paused": {}}}}


def test_a_shared_field_is_removed_with_its_last_owner():
    live = apply(apply(None, ring(labels={"x": "1"}), "a"), ring(labels={"x": "1"}), "b")
    live = apply(live, ring(), "a")
    assert live["metadata"]["labels"] == {"x": "1"}
    assert apply(live, ring(), "b") == ring()


def test_fields_that_the_server_set_stay_when_an_applier_removes_its_own():
    live = apply(None, ring({"paused": True}, labels={"mine": ""}), "a")
    live = merge_patch(live, {"metadata": {"labels": {"servers": ""}}, "spec": {"slices": 4}})
    assert apply(live, ring(), "a") == ring({"slices": 4}, labels={"servers": ""})


def test_apply_leaves_status_alone():
    live = {**apply(None, ring({"slices": 4}), "a"), "status": {"members": 1}}
    assert apply(live, {**ring({"slices": 4}), "status": {"members": 2}}, "a") == live


@pytest.mark.parametrize("config", [ring(managedFields=[{"manager": "a"}]), ring(finalizers=["a", "a"])])
def test_apply_refuses_managed_fields_and_duplicate_items(config):
    with pytest.raises(StatusError) as raised:
        apply(None, config, "a")
    assert raised.value.code == 400


def test_kubectl_takes_over_from_its_client_side_apply_only():
    annotations = {LAST_APPLIED: json.dumps(ring({"slices": 4, "paused": True}))}
    live = update(
        None, ring({"slices": 4, "paused": True}, annotations=annotations), "kubectl-client-side-apply"
    )
    config = ring({"slices": 5, "paused": True})
    migrated = apply(live, config, "kubectl")
    assert json.loads(migrated["metadata"]["annotations"][LAST_APPLIED]) == config
    with pytest.raises(StatusError, match="conflict"):
        apply(live, config, "helm")
    with pytest.raises(StatusError, match=r'1 conflict.*"editor".*\.spec\.slices'):
        apply(update(live, merge_patch(live, {"spec": {"slices": 6}}), "editor"), config, "kubectl")


letters = st.sampled_from("abc")
references = st.fixed_dictionaries({"uid": letters, "name": letters})
configs = st.builds(
    lambda spec, metadata: ring(spec, **metadata),
    st.none() | st.dictionaries(st.sampled_from(["slices", "settleSeconds"]), st.integers(1, 2)),
    st.fixed_dictionaries(
        {},
        optional={
            "labels": st.dictionaries(letters, letters, min_size=1),
            "finalizers": st.lists(letters, unique=True, min_size=1),
            "ownerReferences": st.lists(references, unique_by=lambda item: item["uid"], min_size=1),
        },
    ),
)


def field_values(document):
    metadata = document["metadata"]
    return {
        *document.get("spec", {}).items(),
        *(("label", *label) for label in metadata.get("labels", {}).items()),
        *(("finalizer", name) for name in metadata.get("finalizers", [])),
        *(("owner", item["uid"], item["name"]) for item in metadata.get("ownerReferences", [])),
    }


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.lists(st.tuples(letters, configs), max_size=6))
def test_an_object_is_the_union_of_its_appliers_intents(steps):
    live, intents = None, {}
    for manager, config in steps:
        untouched = copy.deepcopy((live, config))
        others = set().union(*(intent for name, intent in intents.items() if name != manager))
        contradicts = any(
            mine[0] != "finalizer" and mine[:-1] == theirs[:-1] and mine != theirs
            for mine in field_values(config)
            for theirs in others
        )
        try:
            applied = apply(live, config, manager)
        except StatusError as error:
            assert (error.code, contradicts) == (409, True)
            assert field_values(apply(live, config, manager, force=True)) >= field_values(config)
            continue
        assert not contradicts
        assert (live, config) == untouched
        live, intents[manager] = applied, field_values(config)
        assert field_values(live) == others | field_values(config)
        assert apply(live, config, manager, now=LATE) == live


@pytest.mark.parametrize("odd", [1, "a", [], [[1]], [{"uid": {}}], {"a": []}], ids=repr)
@pytest.mark.parametrize("field", ["labels", "annotations", "finalizers", "ownerReferences"])
def test_wrongly_typed_values_pass_through_to_validation(field, odd):
    live = apply(None, ring({"slices": 4}), "kubectl")
    assert apply(live, ring(**{field: odd}), "kubectl")["metadata"][field] == odd
    assert update(live, ring(**{field: odd}), "a")["metadata"][field] == odd
