"""Sends the state machine's requests to the API, and explains the refusals that a user can fix."""

import msgspec

from vnodeslice._api import kinds
from vnodeslice._api.kinds import API_VERSION, GROUP, resource_path
from vnodeslice._kube.connection import Transport
from vnodeslice._kube.discovery import Permission, missing_permissions
from vnodeslice._kube.errors import ApiError, ConfigurationError
from vnodeslice._membership.hedged_transport import HedgedTransport
from vnodeslice._membership.join_retry import NotYet
from vnodeslice._membership.state_machine import MemberStateMachine

_TIMEOUT_SECONDS = 10.0
_VERBS = {
    "rings": ("get",),
    "members": ("get", "list", "watch", "create", "delete"),
    "virtualnodeslices": ("list", "watch"),
    "heartbeats": ("create",),
}


class RingClient:
    """Each request may be sent twice: a create names its object, and a delete has a precondition."""

    def __init__(self, transport: Transport, namespace: str, machine: MemberStateMachine) -> None:
        self.transport: Transport = HedgedTransport(transport, machine.new_call)
        self.namespace = namespace
        self._config = machine.config
        self._ring = machine.config.spec.ring

    async def check_access(self) -> None:
        """Raise ConfigurationError if the API is not installed, or if this account may not use it."""
        try:
            await self.transport.request("GET", f"/apis/{API_VERSION}", timeout=_TIMEOUT_SECONDS)
        except ApiError as error:
            if error.code == 404:
                raise ConfigurationError(
                    f"the cluster has no APIService for {API_VERSION}, so vnodeslice is not installed. "
                    "Run `vnodeslice install`, or try it out with `vnodeslice sandbox up`"
                ) from None
            if error.code == 503:
                raise NotYet(
                    f"the vnodeslice server, as its APIService is unavailable ({error}). "
                    "`vnodeslice doctor` tells why"
                ) from None
            raise
        needed = [Permission(verb, GROUP, name, self.namespace) for name in _VERBS for verb in _VERBS[name]]
        if missing := await missing_permissions(self.transport, needed):
            raise ConfigurationError(
                f"too little RBAC: in the namespace {self.namespace!r} this account lacks {missing}. "
                f"Bind it to the member role: kubectl create rolebinding {self._ring}-member "
                f"--namespace {self.namespace} --clusterrole vnodeslice-member "
                "--serviceaccount NAMESPACE:ACCOUNT"
            )

    async def get_ring(self, *, create: bool = False) -> kinds.Ring:
        """With `create`, a missing Ring is created if the member has `create_ring`."""
        name, namespace = self._ring, self.namespace
        try:
            return msgspec.json.decode(await self._call("GET", "rings", name), type=kinds.Ring)
        except ApiError as error:
            if error.code != 404 or error.reason != "NotFound":
                raise
        if create and self._config.create_ring:
            await self._create_ring()
            return await self.get_ring()
        advice = "Create it" if self._config.create_ring else "Pass create_ring=True, or create it"
        spec = ", spec: {shardBy: UID}" if self._config.shard_selector else ""
        manifest = f"{{apiVersion: {API_VERSION}, kind: Ring, metadata: {{name: {name}}}{spec}}}"
        raise NotYet(
            f"the Ring {namespace}/{name}, which does not exist. {advice}: "
            f"printf '%s\\n' --- '{manifest}' | kubectl create --namespace {namespace} --filename -"
        )

    async def create_member(self, member: kinds.Member) -> kinds.Member:
        try:
            return msgspec.json.decode(await self._call("POST", "members", body=member), type=kinds.Member)
        except ApiError as error:
            if error.code == 403 and "terminat" in error.message:
                raise NotYet(f"the namespace {self.namespace!r}, which is being deleted") from None
            raise

    async def get_member(self, name: str) -> kinds.Member:
        return msgspec.json.decode(await self._call("GET", "members", name), type=kinds.Member)

    async def delete_member(self, member: kinds.MemberReference) -> None:
        options = {"apiVersion": "v1", "kind": "DeleteOptions", "preconditions": {"uid": member.uid}}
        try:
            await self._call("DELETE", "members", member.name, options)
        except ApiError as error:
            if error.code not in (404, 409):
                raise

    async def _create_ring(self) -> None:
        spec = {"shardBy": "UID"} if self._config.shard_selector else {}
        ring = {"apiVersion": API_VERSION, "kind": "Ring", "metadata": {"name": self._ring}, "spec": spec}
        try:
            await self._call("POST", "rings", body=ring)
        except ApiError as error:
            if any(cause.get("reason") == kinds.BUDGET_EXCEEDED for cause in error.details.get("causes", ())):
                raise NotYet(f"room to create the Ring: {error}") from None
            if error.code in (403, 404):
                raise ConfigurationError(
                    f"create_ring=True cannot create the Ring: {error}. It needs the namespace, and the "
                    "verb create on rings, which the member role does not give"
                ) from None
            if error.code != 409:
                raise

    async def _call(self, method: str, plural: str, name: str = "", body: object = None) -> bytes:
        return await self.transport.request(
            method,
            resource_path(plural, self.namespace, name),
            body=None if body is None else msgspec.json.encode(body),
            timeout=_TIMEOUT_SECONDS,
        )
