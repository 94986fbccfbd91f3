"""Gets, lists and watches over HTTP. The objects are Members, because only a request changes those."""

import contextlib
import itertools

import pytest
import yaml

from tests.support import API, Api
from vnodeslice_server.endpoints.continuation import Continuation

TABLE = "application/json;as=Table;g=meta.k8s.io;v=v1"
METADATA = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
METADATA_LIST = METADATA.replace("Metadata;", "MetadataList;")
WATCH_LIST = {
    "sendInitialEvents": "true",
    "resourceVersionMatch": "NotOlderThan",
    "allowWatchBookmarks": "true",
}


class Members:
    def __init__(self, api, namespace):
        self.api, self.path = api, f"{API}/namespaces/{namespace}/members"
        ring = {"metadata": {"name": "web"}, "spec": {"slices": 1, "leaseDurationSeconds": 600}}
        self.start = version(api.create(f"{API}/namespaces/{namespace}/rings", ring))
        self.versions = {name: self.add(name) for name in "abc"}

    def add(self, name, **metadata):
        spec = {"ring": "web", "identity": name, "weight": 0}
        return version(self.api.create(self.path, {"metadata": {"name": name, **metadata}, "spec": spec}))

    def label(self, name, value):
        return version(self.api.merge(f"{self.path}/{name}", {"metadata": {"labels": {"l": value}}}))

    def get(self, accept=None, **params):
        return self.api.get(self.path, params=params, headers={"Accept": accept})


@pytest.fixture
def members(api, namespace):
    return Members(api, namespace)


def version(obj):
    return int(obj["metadata"]["resourceVersion"])


def names(listed):
    return "".join(item["metadata"]["name"] for item in listed["items"])


def summary(events, count):
    return [(e["type"], e["object"]["metadata"].get("name")) for e in itertools.islice(events, count)]


def test_the_version_matrix_of_lists(members):
    b = members.versions["b"]
    members.api.read(members.path, resourceVersion=members.versions["c"])
    for params, expected in [
        ({}, "abc"),
        ({"limit": 1}, "a"),
        ({"resourceVersion": members.versions["c"]}, "abc"),
        ({"resourceVersion": b, "limit": 5}, "ab"),
        ({"resourceVersion": b, "resourceVersionMatch": "Exact"}, "ab"),
        ({"resourceVersion": members.start, "resourceVersionMatch": "Exact"}, ""),
        ({"resourceVersion": b, "resourceVersionMatch": "NotOlderThan", "limit": 1}, "a"),
    ]:
        assert names(members.get(**params).json()) == expected, params


def test_resource_version_zero_ignores_the_limit(members, sandbox):
    with Api(sandbox, "server-1") as replica:
        replica.read(members.path)
        assert names(replica.read(members.path, resourceVersion=0, limit=1)) == "abc"


@pytest.mark.parametrize(
    ("query", "code"),
    [
        ("resourceVersionMatch=NotOlderThan", 422),
        ("resourceVersionMatch=Exact&resourceVersion=0", 422),
        ("resourceVersionMatch=Other&resourceVersion=1", 422),
        ("resourceVersionMatch=Exact&resourceVersion=1&continue=x", 422),
        ("sendInitialEvents=false", 422),
        ("watch=&sendInitialEvents=true", 422),
        ("watch=1&resourceVersionMatch=NotOlderThan", 422),
        ("watch=1&sendInitialEvents=true&resourceVersionMatch=Exact", 422),
        ("watch=1&continue=x", 422),
        ("resourceVersion=x", 400),
        ("watch=1&resourceVersion=-1", 400),
        ("resourceVersion=99999999999999999999", 400),
        ("limit=x", 400),
        ("timeout=soon", 400),
        ("continue=x", 400),
        (f"resourceVersion=5&continue={Continuation(5, 'a').encode()}", 400),
        ("fieldSelector=spec.weight=1", 400),
        ("labelSelector=a%20in", 400),
    ],
)
def test_invalid_options_are_rejected(api, query, code):
    status = api.get(f"{API}/members?{query}").json()
    assert (status["kind"], status["code"]) == ("Status", code)


def test_a_resource_version_from_the_future_times_out(members):
    future = {"resourceVersion": 10**12}
    with members.api.watch(members.path, **future, **WATCH_LIST) as events:
        (event,) = events
    assert (event["type"], event["object"]["code"]) == ("ERROR", 504)
    reply = members.api.get(f"{members.path}/a", params=future)
    assert (reply.status_code, reply.headers["Retry-After"]) == (504, "1")
    assert reply.json()["details"]["causes"][0]["reason"] == "ResourceVersionTooLarge"


def test_a_continue_token_works_on_any_replica(members, sandbox):
    with Api(sandbox, "server-0") as first, Api(sandbox, "server-1") as second:
        page = first.read(members.path, limit=2)
        members.add("d")
        rest = second.read(members.path, limit=2, **{"continue": page["metadata"]["continue"]})
    assert (names(page), page["metadata"]["remainingItemCount"]) == ("ab", 1)
    assert (names(rest), rest["metadata"]) == ("c", {"resourceVersion": page["metadata"]["resourceVersion"]})
    assert set(members.get(limit=1, labelSelector="!x").json()["metadata"]) == {"resourceVersion", "continue"}


def test_a_compacted_resource_version_is_expired(members, sandbox):
    sandbox.etcdctl("etcd-0", "compact", str(members.start))
    exact = members.get(resourceVersion=1, resourceVersionMatch="Exact").json()
    assert (exact["code"], exact["reason"]) == (410, "Expired")
    expired = members.get(**{"continue": Continuation(1, "a\0").encode()}).json()
    assert expired["code"] == 410
    assert names(members.get(**{"continue": expired["metadata"]["continue"]}).json()) == "bc"
    with members.api.watch(members.path, resourceVersion=1) as events:
        (event,) = events
    assert (event["type"], event["object"]["code"], event["object"]["reason"]) == ("ERROR", 410, "Expired")


@pytest.mark.parametrize(
    ("params", "first"),
    [
        ({}, "abc"),
        ({"allowWatchBookmarks": "true"}, "abc|"),
        (WATCH_LIST, "abc|"),
        ({**WATCH_LIST, "resourceVersion": 1}, "abc|"),
        ({**WATCH_LIST, "fieldSelector": "metadata.name=d"}, "|"),
        ({**WATCH_LIST, "allowWatchBookmarks": "false"}, "abc"),
        ({**WATCH_LIST, "sendInitialEvents": "false"}, ""),
        ({"resourceVersion": "a"}, "bc"),
    ],
)
def test_the_initial_events_of_a_watch(members, sandbox, params, first):
    params = {key: members.versions.get(value, value) for key, value in params.items()}
    expected = [("BOOKMARK", None) if name == "|" else ("ADDED", name) for name in first + "d"]
    with Api(sandbox, "server-0") as replica:
        replica.read(members.path)
        with replica.watch(members.path, **params) as events:
            members.add("d")
            assert summary(events, len(expected)) == expected


def test_the_end_of_the_initial_events_is_a_point_to_resume_from(members):
    with members.api.watch(members.path, **WATCH_LIST) as events:
        end = next(event["object"] for event in events if event["type"] == "BOOKMARK")
    assert (end["kind"], end["metadata"]["annotations"]) == ("Member", {"k8s.io/initial-events-end": "true"})
    assert version(end) >= members.versions["c"]
    changed = members.label("a", "x")
    with members.api.watch(members.path, resourceVersion=version(end)) as events:
        assert version(next(events)["object"]) == changed


def test_a_watch_ends_cleanly_after_a_bookmark_past_the_changes_of_other_objects(members):
    quiet = {"labelSelector": "none", "resourceVersion": members.start, "timeoutSeconds": 3}
    with (
        members.api.watch(members.path, **quiet, allowWatchBookmarks="true") as with_bookmarks,
        members.api.watch(members.path, **quiet) as without,
    ):
        (event,) = with_bookmarks
        assert list(without) == []
    assert event["type"] == "BOOKMARK"
    assert version(event["object"]) >= members.versions["c"]


def test_a_watch_can_ask_for_regular_bookmarks_which_come_even_if_nothing_changes(members):
    quiet = {"labelSelector": "none", "resourceVersion": members.start, "bookmarkPeriodMilliseconds": 250}
    with members.api.watch(members.path, **quiet, allowWatchBookmarks="true", timeoutSeconds=30) as events:
        bookmarks = (version(event["object"]) for event in events if event["type"] == "BOOKMARK")
        assert any(first == second for first, second in itertools.pairwise(bookmarks))
    for refused in ({}, {"allowWatchBookmarks": "true", "bookmarkPeriodMilliseconds": 249}):
        reply = members.api.get(members.path, params={"watch": "true", **quiet, **refused})
        assert (reply.status_code, "bookmarkPeriodMilliseconds needs" in reply.text) == (400, True)


def test_selector_transitions_replay_from_history(members):
    versions = [members.label("a", value) for value in ("yes", "no", "never", "yes")]
    with members.api.watch(members.path, labelSelector="l=yes", resourceVersion=members.start) as events:
        seen = [
            (e["type"], version(e["object"]), e["object"]["metadata"]["labels"]["l"])
            for e in itertools.islice(events, 3)
        ]
    assert seen == [
        ("ADDED", versions[0], "yes"),
        ("DELETED", versions[1], "yes"),
        ("ADDED", versions[3], "yes"),
    ]


def test_metadata_only(members):
    protobuf_first = (
        f"{METADATA_LIST.replace('json', 'vnd.kubernetes.protobuf')},{METADATA_LIST},application/json"
    )
    listed = members.get(protobuf_first).json()
    assert (listed["kind"], names(listed)) == ("PartialObjectMetadataList", "abc")
    assert set(listed["items"][0]) == {"kind", "apiVersion", "metadata"}
    assert members.get(METADATA).status_code == 406
    with members.api.watch(members.path, {"Accept": METADATA}, **WATCH_LIST) as events:
        assert {event["object"]["kind"] for event in itertools.islice(events, 4)} == {"PartialObjectMetadata"}


def test_tables_in_lists_and_watches(members):
    def carried(include):
        row = members.get(TABLE, includeObject=include).json()["rows"][0]
        return row["object"] and row["object"]["kind"]

    assert [carried(include) for include in ("", "Object", "None")] == [
        "PartialObjectMetadata",
        "Member",
        None,
    ]
    assert members.get(TABLE, includeObject="Some").status_code == 400
    assert members.get(TABLE, limit=1).json()["metadata"]["remainingItemCount"] == 2
    with members.api.watch(members.path, {"Accept": TABLE}, includeObject="None", **WATCH_LIST) as events:
        members.add("d")
        tables = [event["object"] for event in itertools.islice(events, 5)]
    assert [bool(table["columnDefinitions"]) for table in tables] == [True, False, False, False, False]
    assert [table["rows"][0]["cells"][0] for table in tables] == ["a", "b", "c", "", "d"]
    assert tables[3]["rows"][0]["object"]["metadata"]["annotations"] == {"k8s.io/initial-events-end": "true"}


@pytest.mark.parametrize("selector", ["", "none"])
def test_yaml_lists_equal_json_lists(members, selector):
    exact = {
        "resourceVersion": members.versions["c"],
        "resourceVersionMatch": "Exact",
        "labelSelector": selector,
    }
    reply = members.get("application/yaml", **exact)
    assert reply.text.startswith(("kind:", "apiVersion:"))
    assert yaml.safe_load(reply.text) == members.get(**exact).json()


def test_only_a_long_list_is_compressed(members, sandbox):
    with Api(sandbox, "server-0") as replica:
        assert "Content-Encoding" not in replica.get(members.path).headers
        members.add("d", annotations={"a": "x" * 200_000})
        reply = replica.get(members.path)
        plain = replica.get(members.path, headers={"Accept-Encoding": "identity"})
    assert (reply.headers["Content-Encoding"], names(reply.json())) == ("gzip", "abcd")
    assert ("Content-Encoding" in plain.headers, plain.json()["items"]) == (False, reply.json()["items"])


def test_a_watcher_that_stops_reading_is_cut_off_without_a_gap_and_delays_no_other(members, sandbox):
    start = members.add("big", annotations={"a": "x" * 250_000})
    with (
        Api(sandbox, "server-0") as replica,
        replica.watch(members.path, resourceVersion=start) as stalled,
        replica.watch(members.path, resourceVersion=start) as reading,
    ):
        members.api, written = replica, []
        for number in range(200):
            written.append(members.label("big", str(number)))
            assert version(next(reading)["object"]) == written[-1]
        got = []
        with contextlib.suppress(OSError):  # The stream ends cleanly only if it is read in time.
            got.extend(version(event["object"]) for event in stalled)
    assert got == written[: len(got)]
    assert len(got) < len(written)
