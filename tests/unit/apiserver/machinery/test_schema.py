import copy
from typing import Annotated

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vnodeslice._api.kinds import Heartbeat, Member, Ring, VirtualNodeSlice
from vnodeslice_server.machinery.schema import prune, schema_of, validate

RING = schema_of(Ring)


def test_the_schema_carries_the_annotations():
    slices = RING.child("spec").child("slices")
    assert (slices.type, slices.minimum, slices.maximum, slices.default) == ("integer", 1, 65_536, 256)
    assert slices.description.startswith("How many slices")
    owners = RING.child("metadata").child("ownerReferences")
    assert (owners.list_type, owners.list_keys, owners.items.atomic) == ("map", ("uid",), True)
    assert schema_of(Member).child("spec").required == ("ring", "identity")


def test_a_constraint_that_validation_would_miss_is_refused():
    class Odd(msgspec.Struct):
        size: Annotated[int, msgspec.Meta(multiple_of=2)]

    with pytest.raises(TypeError, match="structural"):
        schema_of(Odd)


def test_prune_drops_unknown_fields_and_nulls():
    document = {
        "metadata": {"creationTimestamp": None, "selfLink": "", "ownerReferences": [{"uid": "u", "x": 1}]},
        "spec": {"slices": 4.0, "Slices": 5, "a\nb": None},
        "extra": {"deep": 1},
    }
    untouched = copy.deepcopy(document)
    pruned, unknown = prune(RING, document)
    assert (
        msgspec.json.encode(pruned) == b'{"metadata":{"ownerReferences":[{"uid":"u"}]},"spec":{"slices":4}}'
    )
    assert unknown == ["metadata.ownerReferences[0].x", "spec.Slices", "spec.a\\nb", "extra"]
    assert document == untouched


def test_a_null_label_is_an_empty_one():
    assert prune(RING, {"metadata": {"labels": {"a": None}}}) == ({"metadata": {"labels": {"a": ""}}}, [])


@pytest.mark.parametrize(
    ("document", "field", "reason"),
    [
        ({"spec": {"slices": 0}}, "spec.slices", "Invalid"),
        ({"spec": {"slices": 65_537}}, "spec.slices", "Invalid"),
        ({"spec": {"slices": True}}, "spec.slices", "TypeInvalid"),
        ({"spec": {"slices": 1.5}}, "spec.slices", "TypeInvalid"),
        ({"spec": {"shardBy": "name"}}, "spec.shardBy", "NotSupported"),
        ({"spec": []}, "spec", "TypeInvalid"),
        ({"metadata": {"generation": 1 << 63}}, "metadata.generation", "Invalid"),
        ({"metadata": {"finalizers": [None]}}, "metadata.finalizers[0]", "TypeInvalid"),
        ({"metadata": {"labels": {"a": 1}}}, "metadata.labels.a", "TypeInvalid"),
        ({"metadata": {"labels": {"\ud800": ""}}}, "metadata.labels", "Invalid"),
        ({"metadata": {"creationTimestamp": "2026-01-01"}}, "metadata.creationTimestamp", "TypeInvalid"),
        (
            {"metadata": {"creationTimestamp": "2026-13-01T00:00:00Z"}},
            "metadata.creationTimestamp",
            "TypeInvalid",
        ),
        (
            {"metadata": {"ownerReferences": [{"apiVersion": "v1", "kind": "Pod", "name": "a"}]}},
            "metadata.ownerReferences[0].uid",
            "Required",
        ),
    ],
)
def test_validate_names_the_field(document, field, reason):
    assert [(error.field, error.reason) for error in validate(RING, document)] == [
        (field, f"FieldValue{reason}")
    ]


@pytest.mark.parametrize(
    ("time", "valid"),
    [("23:59:59.5-23:59", True), ("00:00:00+00:99", False), ("24:00:00Z", False), ("00:00:60Z", False)],
)
def test_only_a_time_that_go_can_read_is_valid(time, valid):
    errors = validate(RING, {"metadata": {"managedFields": [{"time": f"2026-01-01T{time}"}]}})
    assert [error.field for error in errors] == ([] if valid else ["metadata.managedFields[0].time"])


ODD = [None, True, 0, -1, 2.0, 2.5, 1 << 63, "", "\ud800", "x" * 300, [], [None], {}, {"a": "\udfff"}]


def documents(schema):
    """Documents that mostly follow the schema."""
    if schema.properties:
        members = {name: documents(child) for name, child in schema.properties.items()}
        fitting = st.fixed_dictionaries(
            {name: members.pop(name) for name in schema.required}, optional=members
        )
    elif schema.values:
        fitting = st.dictionaries(st.sampled_from(["a", "é"]), documents(schema.values), max_size=1)
    elif schema.items:
        fitting = st.lists(documents(schema.items), max_size=1)
    else:
        plain = {"integer": [2, 100], "boolean": [True]}.get(schema.type, ["2026-01-01T00:00:00Z"])
        fitting = st.sampled_from(schema.enum or plain)
    return st.integers(0, 19).flatmap(lambda roll: st.sampled_from(ODD) if roll == 7 else fitting)


@pytest.mark.parametrize("kind", [Ring, Member, VirtualNodeSlice, Heartbeat])
def test_a_document_without_errors_converts_and_encodes(kind):
    schema = schema_of(kind)
    outcomes = set()

    @settings(derandomize=True, deadline=None, database=None, max_examples=100)
    @given(documents(schema).filter(lambda document: isinstance(document, dict)))
    def check(document):
        pruned, _ = prune(schema, document)
        valid = not validate(schema, pruned)
        outcomes.add(valid)
        if valid:
            converted = msgspec.convert(pruned, kind)
            assert msgspec.json.decode(msgspec.json.encode(converted), type=kind) == converted

    check()
    assert outcomes == {True, False}
