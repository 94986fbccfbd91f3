"""Lists the HTTP operations of a resource, in a form that both OpenAPI v2 and v3 are built from."""

from collections.abc import Iterator
from dataclasses import dataclass

from vnodeslice_server.machinery.resources import ResourceInfo

OBJECT_TYPES = ("application/json", "application/yaml")
PATCH_TYPES = (
    "application/apply-patch+yaml",
    "application/json-patch+json",
    "application/merge-patch+json",
    "application/strategic-merge-patch+json",
)

PATH_PARAMETERS = {"namespace": "The objects' namespace.", "name": "The object's name."}
QUERY_PARAMETERS = {
    "allowWatchBookmarks": ("boolean", "Let a watch send BOOKMARK events."),
    "bookmarkPeriodMilliseconds": ("integer", "Send a BOOKMARK this often, to show that the watch is alive."),
    "continue": ("string", "The token from the previous page."),
    "dryRun": ("string", "All: check everything, and store nothing."),
    "fieldManager": ("string", "Who makes the change, for managedFields. Required for apply."),
    "fieldSelector": ("string", "Only objects whose fields match."),
    "fieldValidation": (
        "string",
        "What unknown and duplicate fields cause: Ignore, Warn (default) or Strict.",
    ),
    "force": ("boolean", "Let an apply take fields that other managers own."),
    "gracePeriodSeconds": ("integer", "Accepted, and without effect."),
    "labelSelector": ("string", "Only objects whose labels match."),
    "limit": ("integer", "The most objects in one page."),
    "orphanDependents": ("boolean", "Deprecated: use propagationPolicy."),
    "propagationPolicy": ("string", "What happens to dependents: Orphan, Background or Foreground."),
    "resourceVersion": ("string", "The version to read at, or to watch from. Unset means the most recent."),
    "resourceVersionMatch": ("string", "How resourceVersion is meant: NotOlderThan or Exact."),
    "sendInitialEvents": ("boolean", "Begin a watch with the current state, ended by a bookmark."),
    "shardSelector": ("string", "Only objects whose uid or namespace hashes into these shardRange() terms."),
    "timeoutSeconds": ("integer", "End a watch after this long."),
    "watch": ("boolean", "Stream changes instead of listing."),
}

_SELECTORS = ("fieldSelector", "labelSelector", "shardSelector")
_SELECT = (*_SELECTORS, "continue", "limit", "resourceVersion", "resourceVersionMatch")
_LIST = (
    *_SELECT,
    "allowWatchBookmarks",
    "bookmarkPeriodMilliseconds",
    "sendInitialEvents",
    "timeoutSeconds",
    "watch",
)
_WRITE = ("dryRun", "fieldManager", "fieldValidation")
_DELETE = ("dryRun", "gracePeriodSeconds", "orphanDependents", "propagationPolicy")


@dataclass(frozen=True, slots=True)
class Operation:
    path: str
    method: str
    action: str
    identifier: str
    description: str
    query: tuple[str, ...]
    # `response` and `body` each name a schema: the kind, its list, or a type of meta.k8s.io.
    response: str
    body: str = ""
    codes: tuple[int, ...] = (200,)

    @property
    def body_types(self) -> tuple[str, ...]:
        return PATCH_TYPES if self.method == "patch" else OBJECT_TYPES


def operations(resource: ResourceInfo) -> Iterator[Operation]:
    kind, listed = resource.kind, f"{resource.kind}List"
    everywhere = f"/apis/{resource.api_version}/{resource.plural}"
    collection = f"/apis/{resource.api_version}/namespaces/{{namespace}}/{resource.plural}"
    one = f"{collection}/{{name}}"
    api = "".join(
        part.capitalize() for part in (*resource.group.removesuffix(".k8s.io").split("."), resource.version)
    )
    name = f"{api}Namespaced{kind}"

    if "list" in resource.verbs:
        about = f"List or watch objects of kind {kind}."
        yield Operation(everywhere, "get", "list", f"list{api}{kind}ForAllNamespaces", about, _LIST, listed)
        yield Operation(collection, "get", "list", f"list{name}", about, _LIST, listed)
    if "create" in resource.verbs:
        yield Operation(
            collection, "post", "post", f"create{name}", f"Create a {kind}.", _WRITE, kind, kind, (201,)
        )
    if "deletecollection" in resource.verbs:
        identifier, about = f"delete{api}CollectionNamespaced{kind}", f"Delete each matching {kind}."
        query: tuple[str, ...] = (*_SELECT, *_DELETE)
        yield Operation(
            collection, "delete", "deletecollection", identifier, about, query, listed, "DeleteOptions"
        )
    if "get" in resource.verbs:
        yield Operation(one, "get", "get", f"read{name}", f"Read a {kind}.", ("resourceVersion",), kind)
    if "update" in resource.verbs:
        yield Operation(one, "put", "put", f"replace{name}", f"Replace a {kind}.", _WRITE, kind, kind)
    if "patch" in resource.verbs:
        about, query = f"Patch or apply a {kind}.", (*_WRITE, "force")
        yield Operation(one, "patch", "patch", f"patch{name}", about, query, kind, "Patch", (200, 201))
    if "delete" in resource.verbs:
        about = f"Delete a {kind}. The answer is the object itself while it stays to be finalized."
        yield Operation(one, "delete", "delete", f"delete{name}", about, _DELETE, "Status", "DeleteOptions")
