"""Parses the verb, resource, namespace and name of a request."""

from collections.abc import Mapping
from urllib.parse import parse_qsl

from starlette.types import ASGIApp, Receive, Scope, Send

from vnodeslice_server.endpoints.request_context import Call, RequestInfo, is_true
from vnodeslice_server.machinery import errors
from vnodeslice_server.machinery.errors import StatusError
from vnodeslice_server.machinery.selectors import parse_fields

_VERBS = {
    "GET": "get",
    "HEAD": "get",
    "POST": "create",
    "PUT": "update",
    "PATCH": "patch",
    "DELETE": "delete",
}
_MAX_PARAMETERS = 100
_MAX_PATH_LENGTH = 2_048
"""No object has a longer path. Paths and names are bounded because they are keys of the review cache."""
_MAX_NAME_LENGTH = 253


class RequestInfoFilter:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if len(scope["path"]) > _MAX_PATH_LENGTH:
            raise errors.bad_request(f"the path is longer than {_MAX_PATH_LENGTH} characters")
        call = Call.of(scope)
        if query := scope["query_string"]:
            try:
                pairs = parse_qsl(query.decode(), keep_blank_values=True, max_num_fields=_MAX_PARAMETERS)
            except ValueError as error:
                raise errors.bad_request(f"the query cannot be read: {error}") from None
            call.query = dict(reversed(pairs))
        call.info = request_info(scope["method"], scope["path"], call.query)
        await self._app(scope, receive, send)


def request_info(method: str, path: str, query: Mapping[str, str]) -> RequestInfo:
    parts = path.strip("/").split("/")
    if len(parts) < 4 or parts[0] != "apis" or not all(parts):
        return RequestInfo(method.lower(), path)
    _, group, version, *rest = parts
    namespace = ""
    if rest[0] == "namespaces" and len(rest) > 2:
        _, namespace, *rest = rest
    resource, name, subresource = rest[0], "".join(rest[1:2]), "/".join(rest[2:])
    verb = _VERBS.get(method, method.lower())
    if not name and verb == "get":
        verb, name = "watch" if is_true(query.get("watch")) else "list", _selected_name(query)
    elif not name and verb == "delete":
        verb = "deletecollection"
    return RequestInfo(verb, path, group, version, resource, subresource, namespace, name)


def _selected_name(query: Mapping[str, str]) -> str:
    """A list that selects one name is authorized for that name, so RBAC's resourceNames can allow it."""
    try:
        terms = parse_fields(query.get("fieldSelector", ""))
    except StatusError:
        return ""  # The endpoint rejects the selector after the list has been authorized.
    name = next((term.value for term in terms if term.field == "metadata.name" and not term.negated), "")
    return name if len(name) <= _MAX_NAME_LENGTH else ""
