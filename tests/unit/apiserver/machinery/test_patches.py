import copy
import json

import jsonpatch
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vnodeslice._api.kinds import Ring
from vnodeslice_server.machinery.errors import StatusError
from vnodeslice_server.machinery.patches import json_patch, merge_patch, strategic_merge_patch
from vnodeslice_server.machinery.schema import schema_of

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
RING = schema_of(Ring)


def code(patcher, *arguments):
    with pytest.raises(StatusError) as raised:
        patcher(*arguments)
    return raised.value.code


def test_json_patch_applies_each_operation_in_turn():
    patch = [
        {"op": "test", "path": "/a~1b", "value": [1]},
        {"op": "add", "path": "/a~1b/-", "value": 2},
        {"op": "copy", "from": "/a~1b", "path": "/c"},
        {"op": "remove", "path": "/c/0"},
        {"op": "move", "from": "/a~1b", "path": "/d"},
        {"op": "replace", "path": "/d/0", "value": 3},
    ]
    assert json_patch({"a/b": [1]}, patch) == {"c": [2], "d": [3, 2]}


def test_json_patch_treats_an_absent_member_as_null():
    patch = [{"op": "test", "path": "/a", "value": None}, {"op": "replace", "path": "/a", "value": 1}]
    assert json_patch({}, patch) == {"a": 1}


@pytest.mark.parametrize(
    ("patch", "expected"),
    [
        ({}, 400),
        ([1], 400),
        ([{"op": "test", "path": "/a", "value": 1}] * 10_001, 413),
        ([{"op": "test", "path": "/a", "value": True}], 422),
        ([{"op": "remove", "path": "/b"}], 422),
        ([{"op": "add", "path": "/b/c", "value": 1}], 422),
        ([{"op": "add", "path": "/b"}], 422),
        ([{"op": "append", "path": "/a", "value": "x"}], 422),
        ([{"op": "copy", "from": "", "path": f"/{n}"} for n in range(40)], 422),
        (
            [
                {"op": "add", "path": "/s", "value": "x" * 2**20},
                *[{"op": "copy", "from": "/s", "path": "/t"}] * 3,
            ],
            422,
        ),
    ],
)
def test_json_patch_refusals(patch, expected):
    assert code(json_patch, {"a": 1}, patch) == expected


@pytest.mark.parametrize("last", [[], [{"op": "copy", "from": "/a", "path": "/c"}]])
def test_json_patch_cannot_build_a_deep_document(last):
    wrap = [
        {"op": "add", "path": "/b", "value": {}},
        {"op": "move", "from": "/a", "path": "/b/a"},
        {"op": "move", "from": "/b", "path": "/a"},
    ]
    assert code(json_patch, {"a": 1}, wrap * 3000 + last) == 400


def test_merge_patch():
    document = {"a": {"b": 1, "c": 2}, "d": [1], "e": 1}
    patch = {"a": {"b": None}, "d": [2], "e": {"f": None, "g": 1}}
    assert merge_patch(document, patch) == {"a": {"c": 2}, "d": [2], "e": {"g": 1}}
    assert code(merge_patch, document, []) == 400


A, B = {"uid": "a", "name": "a"}, {"uid": "b", "name": "b"}
LIVE = {"labels": {"a": "1", "b": "2"}, "finalizers": ["a", "b"], "ownerReferences": [A, B]}


@pytest.mark.parametrize(
    ("patch", "changes"),
    [
        ({"labels": {"a": None}}, {"labels": {"b": "2"}}),
        ({"labels": {"$patch": "replace", "c": "3"}}, {"labels": {"c": "3"}}),
        ({"labels": {"$patch": "delete"}}, {"labels": {}}),
        ({"labels": {"$retainKeys": ["a", "c"], "c": "3"}}, {"labels": {"a": "1", "c": "3"}}),
        ({"finalizers": ["c"]}, {"finalizers": ["c", "a", "b"]}),
        ({"finalizers": ["b", "c"]}, {"finalizers": ["a", "b", "c"]}),
        ({"$deleteFromPrimitiveList/finalizers": ["a"]}, {"finalizers": ["b"]}),
        (
            {"$setElementOrder/finalizers": ["b", "c", "a"], "finalizers": ["c"]},
            {"finalizers": ["b", "c", "a"]},
        ),
        (
            {"ownerReferences": [{"uid": "b", "name": "c"}]},
            {"ownerReferences": [A, {"uid": "b", "name": "c"}]},
        ),
        ({"ownerReferences": [{"uid": "a", "$patch": "delete"}]}, {"ownerReferences": [B]}),
        ({"ownerReferences": [B, {"$patch": "replace"}]}, {"ownerReferences": [B]}),
        ({"$setElementOrder/ownerReferences": [{"uid": "b"}, {"uid": "a"}]}, {"ownerReferences": [B, A]}),
        ({"managedFields": [{}]}, {"managedFields": [{}]}),
    ],
)
def test_strategic_merge_patch(patch, changes):
    assert strategic_merge_patch(RING, {"metadata": LIVE}, {"metadata": patch}) == {
        "metadata": LIVE | changes
    }


@pytest.mark.parametrize(
    "patch",
    [
        {"$patch": "other"},
        {"ownerReferences": [{"name": "no key"}]},
        {"finalizers": [["a"]]},
        {"$setElementOrder/finalizers": "a"},
        {"$retainKeys": ["labels"], "finalizers": []},
    ],
)
def test_malformed_strategic_merge_patch(patch):
    assert code(strategic_merge_patch, RING, {"metadata": LIVE}, {"metadata": patch}) == 400


def values(keys, scalars):
    return st.recursive(
        st.sampled_from(scalars),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(keys), inner, max_size=3),
        max_leaves=6,
    )


plain = values(["a", "b", "~/", "0"], [None, 2, "a", True])
objects = st.dictionaries(st.sampled_from("ab"), plain)
pointers = st.lists(st.sampled_from(["/a", "/b", "/0", "/-", "/-1", "/~", "/", "a"]), max_size=3).map("".join)
operations = st.fixed_dictionaries(
    {"op": st.sampled_from(["add", "remove", "replace", "move", "copy", "test", []]), "path": pointers},
    optional={"from": pointers | plain, "value": plain},
)
KEYS = [*LIVE, "uid", "$patch", "$retainKeys"]
KEYS += [
    f"${directive}/{key}" for directive in ("setElementOrder", "deleteFromPrimitiveList") for key in LIVE
]
directed = st.dictionaries(
    st.sampled_from(KEYS), values(KEYS, [None, 1, "a", "replace", "delete"]), max_size=3
)


def outcome(patcher, document, patch):
    """Check that a patcher returns JSON or raises a 4xx, and that it leaves its arguments unchanged."""
    before = copy.deepcopy((document, patch))
    try:
        result = patcher(document, patch)
    except StatusError as error:
        assert error.code in (400, 422)
        result = None
    assert (document, patch) == before
    assert json.loads(json.dumps(result)) == result
    return result


@seeded
@given(objects, objects)
def test_a_json_patch_of_the_difference_gives_the_target(document, target):
    assert outcome(json_patch, document, jsonpatch.make_patch(document, target).patch) == target


@seeded
@given(objects, st.lists(operations, max_size=3))
def test_any_json_patch_applies_or_is_refused(document, patch):
    outcome(json_patch, document, patch)


@seeded
@given(objects, objects)
def test_merge_patches_are_idempotent_and_agree_where_no_list_merges(document, patch):
    once = outcome(merge_patch, document, patch)
    assert merge_patch(once, patch) == once
    assert strategic_merge_patch(RING, document, patch) == once


@seeded
@given(directed)
def test_any_strategic_merge_patch_applies_or_is_refused(patch):
    outcome(
        lambda *arguments: strategic_merge_patch(RING, *arguments), {"metadata": LIVE}, {"metadata": patch}
    )
