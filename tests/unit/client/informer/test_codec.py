"""Decoding objects, and placing them in the hash space."""

import json

import msgspec
import pytest

from vnodeslice._api.hashing import hash_key
from vnodeslice._informer.cache import NOWHERE, Entry
from vnodeslice._informer.codec import Parent, Placement, decode_page


def place(placement, **metadata) -> Entry:
    body = {"metadata": {"name": "c", "namespace": "ns", "uid": "child", **metadata}, "spec": {"for": "ns/w"}}
    return placement.entry(msgspec.Raw(json.dumps(body).encode()))


@pytest.mark.parametrize(
    ("shard_by", "namespaced", "parent", "hashed"),
    [
        ("Name", True, "ns/w", "ns/w"),
        ("Name", False, "/w", "/w"),
        ("Namespace", True, "ns/w", "ns"),
        ("UID", True, "ns/w", "p"),
    ],
)
def test_a_child_is_in_the_slice_of_its_controller(shard_by, namespaced, parent, hashed):
    placement = Placement(shard_by, Parent("example.com", "Website", namespaced))
    owner = {"apiVersion": "example.com/v2", "kind": "Website", "name": "w", "uid": "p", "controller": True}
    child = place(placement, ownerReferences=[{**owner, "name": "other", "controller": False}, owner])
    assert (child.parent, child.point) == (parent, hash_key(shard_by, hashed))
    assert place(placement, ownerReferences=[{**owner, "apiVersion": "other.org/v2"}]).point == NOWHERE
    assert place(placement).point == NOWHERE


def test_a_key_function_may_read_any_field():
    placed = place(Placement("Name", key=lambda value: value["spec"]["for"]))
    assert (placed.key, placed.parent, placed.point) == ("ns/c", "ns/w", hash_key("Name", "ns/w"))


@pytest.mark.parametrize("depth", [900, 980, 9000])
def test_an_object_nested_too_deeply_affects_only_itself(depth):
    nested = b'["]\\"[",' * depth + b"0" + b"]" * depth
    deep = b'{"spec":%s,"metadata":{"name":"deep"}}' % nested
    page = decode_page(b'{"items":[%s,{"metadata":{"name":"plain"}}],"metadata":{}}' % deep)
    first, second = (Placement("Name").entry(item) for item in page.items)
    assert (first.key, msgspec.json.decode(second.json)) == ("/deep", {"metadata": {"name": "plain"}})
    if bytes(first.json) != deep:
        with pytest.raises(msgspec.MsgspecError):
            msgspec.json.decode(first.json)


def test_half_a_surrogate_pair_in_one_object_does_not_spoil_its_page():
    text = r"\ud800 \ud83d\ude00 \\ud800 \uDC00"
    page = decode_page(f'{{"metadata":{{}},"items":[{{"data":"{text}"}}]}}'.encode())
    assert msgspec.json.decode(page.items[0]) == {"data": "\ufffd \U0001f600 \\ud800 \ufffd"}
