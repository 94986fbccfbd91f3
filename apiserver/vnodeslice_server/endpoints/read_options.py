"""Parses and validates the query parameters of a get, list or watch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from vnodeslice._api.kinds import BOOKMARK_PERIOD_PARAMETER, MIN_BOOKMARK_MILLISECONDS
from vnodeslice_server.endpoints import continuation
from vnodeslice_server.endpoints.continuation import Continuation
from vnodeslice_server.endpoints.request_context import is_true
from vnodeslice_server.machinery import errors
from vnodeslice_server.machinery.errors import FieldError, ResourceOrKind, quoted
from vnodeslice_server.machinery.selectors import parse_fields, parse_labels
from vnodeslice_server.machinery.shard_selector import parse_shards
from vnodeslice_server.storage.entries import Selection, StoredKind
from vnodeslice_server.storage.records import ObjectT
from vnodeslice_server.storage.store import LATEST, Match, Version

Query = Mapping[str, str]

_INTEGER = re.compile(r"[-+]?[0-9]{1,19}")
_MATCH = "resourceVersionMatch"
_NOT_OLDER = "NotOlderThan"
_LIST_OPTIONS = ResourceOrKind("meta.k8s.io", "ListOptions")


@dataclass(frozen=True)
class ListOptions:
    version: Version
    limit: int = 0
    start: str = ""


@dataclass(frozen=True)
class WatchOptions:
    version: Version
    """With initial events, how fresh they must be. Without them, the version after which events are sent."""
    with_state: bool
    bookmarks: bool
    timeout_seconds: int
    bookmark_seconds: float = 0.0
    """If this is set, a bookmark is sent this often, even if it has no new version to tell."""


def selection(kind: StoredKind[ObjectT], namespace: str, query: Query) -> Selection[ObjectT]:
    fields = parse_fields(query.get("fieldSelector", ""))
    known = ("metadata.name", "metadata.namespace", *kind.fields)
    for term in fields:
        if term.field not in known:
            raise errors.bad_request(
                f"field label not supported: {errors.escaped(term.field)} (supported: {', '.join(known)})"
            )
    labels = parse_labels(query.get("labelSelector", "")) or None
    return Selection(kind, namespace, labels, fields, parse_shards(query.get("shardSelector", "")))


def get_version(query: Query) -> Version:
    """Parse resourceVersion: unset means the most recent, 0 means any, and N means not older than N."""
    text = query.get("resourceVersion", "")
    if not text:
        return LATEST
    if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) < 2**63):
        raise errors.bad_request(f"invalid resource version: {quoted(text)} is not a version of this server")
    return Version(Match.NOT_OLDER, int(text)) if int(text) else Version(Match.ANY)


def list_options(query: Query) -> ListOptions:
    match, token, limit = query.get(_MATCH, ""), query.get("continue", ""), max(0, integer(query, "limit"))
    integer(query, "timeoutSeconds")  # It is validated, although a list does not use it.
    sent = query.get("resourceVersion", "")
    problems = _match_problems(query, match, ("Exact", _NOT_OLDER))
    if match and not sent:
        problems.append(_forbid_match("is forbidden unless resourceVersion is provided"))
    if match == "Exact" and sent == "0":
        problems.append(_forbid_match('"exact" is forbidden for resourceVersion "0"'))
    if "sendInitialEvents" in query:
        problems.append(FieldError.forbidden("sendInitialEvents", "sendInitialEvents is forbidden for list"))
    if problems:
        raise errors.invalid(_LIST_OPTIONS, "", problems)
    version = get_version(query)
    if token:
        if version.revision:
            raise errors.bad_request("specifying resource version is not allowed when using continue")
        revision, start = Continuation.decode(token)
        return ListOptions(
            LATEST if revision == continuation.LATEST else Version(Match.EXACT, revision), limit, start
        )
    if version.match is Match.ANY:
        return ListOptions(version)  # Like kube-apiserver's watch cache, ignore the limit.
    if version.revision and (match == "Exact" or (limit and not match)):
        version = Version(Match.EXACT, version.revision)
    return ListOptions(version, limit)


def watch_options(query: Query) -> WatchOptions:
    integer(query, "limit")  # It is validated, although a watch does not use it.
    match, initial_events = query.get(_MATCH, ""), query.get("sendInitialEvents")
    if query.get("resourceVersion", "") in ("", "0") and not match and initial_events is None:
        match, initial_events = _NOT_OLDER, "true"
    problems = _match_problems(query, match, (_NOT_OLDER,))
    if initial_events is not None and match != _NOT_OLDER:
        why = f"sendInitialEvents requires setting {_MATCH} to {_NOT_OLDER}"
        problems.append(FieldError.forbidden(_MATCH, why))
    if match and initial_events is None:
        problems.append(_forbid_match("is forbidden for watch unless sendInitialEvents is provided"))
    if problems:
        raise errors.invalid(_LIST_OPTIONS, "", problems)
    version, with_state = get_version(query), is_true(initial_events)
    if version.revision and not with_state:
        version = Version(Match.EXACT, version.revision)
    bookmarks = is_true(query.get("allowWatchBookmarks"))
    period = integer(query, BOOKMARK_PERIOD_PARAMETER)
    if period and (period < MIN_BOOKMARK_MILLISECONDS or not bookmarks):
        needs = f"allowWatchBookmarks, and a value of at least {MIN_BOOKMARK_MILLISECONDS}"
        raise errors.bad_request(f"{BOOKMARK_PERIOD_PARAMETER} needs {needs}")
    return WatchOptions(version, with_state, bookmarks, integer(query, "timeoutSeconds"), period / 1000)


def integer(query: Query, name: str) -> int:
    text = query.get(name) or "0"
    if not _INTEGER.fullmatch(text) or not -(2**63) <= int(text) < 2**63:
        raise errors.bad_request(f"{name} must be an integer, not {quoted(text)}")
    return int(text)


def _match_problems(query: Query, match: str, supported: tuple[str, ...]) -> list[FieldError]:
    problems = []
    if match and query.get("continue"):
        problems.append(_forbid_match("is forbidden when continue is provided"))
    if match and match not in supported:
        problems.append(FieldError.unsupported(_MATCH, match, supported))
    return problems


def _forbid_match(why: str) -> FieldError:
    return FieldError.forbidden(_MATCH, f"{_MATCH} {why}")
