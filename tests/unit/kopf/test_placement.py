import pytest

from vnodeslice_kopf._placement import ring_key

OWNERS = [{"name": "other", "uid": "1"}, {"name": "parent", "uid": "2", "controller": True}]


@pytest.mark.parametrize(
    ("owners", "with_owner", "by_name", "by_uid"),
    [(OWNERS, True, "ns/parent", "2"), (OWNERS, False, "ns/own", "3"), (OWNERS[:1], True, "ns/own", "3")],
)
def test_only_a_controller_reference_places_an_object(owners, with_owner, by_name, by_uid):
    body = {"metadata": {"namespace": "ns", "name": "own", "uid": "3", "ownerReferences": owners}}
    assert [ring_key(body, by_uid=each, with_owner=with_owner) for each in (False, True)] == [by_name, by_uid]


def test_a_cluster_scoped_object_has_the_key_that_its_informer_hashes():
    assert ring_key({"metadata": {"name": "node"}}, by_uid=False, with_owner=True) == "/node"
