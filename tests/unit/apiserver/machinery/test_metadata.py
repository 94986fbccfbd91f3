import msgspec
import pytest

from vnodeslice._api import names
from vnodeslice._api.meta import ObjectMeta
from vnodeslice_server.machinery.metadata import validate_metadata


@pytest.mark.parametrize(
    ("problems", "valid", "invalid"),
    [
        (names.dns_label_problems, ["a", "0-a", "a" * 63], ["", "A", "a.b", "-a", "a-", "a" * 64]),
        (names.dns_subdomain_problems, ["a", "a.b-c", "a" * 253], ["", "a..b", "a.", "a/b", "a" * 254]),
        (names.label_value_problems, ["", "A_b.c-1", "a" * 63], ["_a", "a b", "a/b", "a" * 64]),
        (names.qualified_name_problems, ["A", "a.io/B_c"], ["", "/a", "a/", "A/b", "a/b/c", "a/" + "b" * 64]),
    ],
)
def test_name_syntax(problems, valid, invalid):
    assert [text for text in valid if problems(text)] == []
    assert [text for text in [*invalid, "a\n", "é", "a" * 3_000_000] if not problems(text)] == []


def owner(**changes):
    return {"apiVersion": "apps/v1", "kind": "Deployment", "name": "web", "uid": "u"} | changes


def fields(metadata):
    return [error.field for error in validate_metadata(msgspec.convert(metadata, ObjectMeta))]


def test_valid_metadata_has_no_errors():
    metadata = {
        "labels": {"a.io/b": ""},
        "annotations": {"A.io/B": "x" * (256 * 1024 - 6)},
        "finalizers": ["orphan", "a.io/b"],
        "ownerReferences": [owner(controller=True), owner(uid="v", controller=False)],
    }
    assert fields(metadata) == []


@pytest.mark.parametrize(
    ("metadata", "field"),
    [
        ({"labels": {"a b": "c"}}, "labels"),
        ({"labels": {"a": "b c"}}, "labels"),
        ({"annotations": {"a b": ""}}, "annotations"),
        ({"annotations": {"a": "é" * 128 * 1024}}, "annotations"),
        ({"finalizers": ["a b"]}, "finalizers"),
        ({"finalizers": ["orphan", "foregroundDeletion"]}, "finalizers"),
        ({"ownerReferences": [owner(uid="")]}, "ownerReferences.uid"),
        ({"ownerReferences": [owner(apiVersion="a/b/c")]}, "ownerReferences.apiVersion"),
        ({"ownerReferences": [owner(apiVersion="v1", kind="Event")]}, "ownerReferences"),
        ({"ownerReferences": [owner(controller=True), owner(controller=True)]}, "ownerReferences"),
    ],
)
def test_invalid_metadata_names_the_field(metadata, field):
    assert fields(metadata) == [f"metadata.{field}"]


def test_errors_are_bounded():
    assert len(fields({"labels": {f"bad {index}": "" for index in range(1000)}})) == 100
