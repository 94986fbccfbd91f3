"""A member's requests to the ring's API, heartbeats and watches aside, and what their refusals mean."""

import re
import secrets
from dataclasses import dataclass

import msgspec

from vnodeslice import _clock
from vnodeslice._api import kinds
from vnodeslice._api.kinds import API_VERSION, GROUP, resource_path
from vnodeslice._api.meta import ObjectMeta
from vnodeslice._core.lease import Lease
from vnodeslice._kube.connection import Connection
from vnodeslice._kube.discovery import Right, missing_rights
from vnodeslice._kube.errors import ApiError, ConfigurationError

_TIMEOUT_SECONDS = 10.0
_RIGHTS = {
    "rings": ("get",),
    "members": ("get", "list", "watch", "create", "delete"),
    "virtualnodeslices": ("list", "watch"),
    "heartbeats": ("create",),
}


class NotYet(Exception):
    """The member must wait. The message says for what."""


@dataclass(frozen=True)
class Registration:
    member: kinds.MemberReference
    lease: Lease


class Registrar:
    def __init__(
        self, connection: Connection, namespace: str, spec: kinds.MemberSpec, *, by_uid: bool
    ) -> None:
        self._connection = connection
        self._namespace = namespace
        self._spec = spec
        self._by_uid = by_uid  # whether the ring must be sharded by UID
        self._name = ""  # of a registration that may or may not have been made

    async def check(self, *, create_ring: bool) -> None:
        """Raise ConfigurationError if the API is not installed, or we may not use it."""
        try:
            await self._connection.request("GET", f"/apis/{API_VERSION}", timeout=_TIMEOUT_SECONDS)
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
        rights = [
            Right(verb, GROUP, plural, self._namespace) for plural in _RIGHTS for verb in _RIGHTS[plural]
        ]
        if missing := await missing_rights(self._connection, rights):
            raise ConfigurationError(
                f"too little RBAC: in the namespace {self._namespace!r} this account lacks {missing}. "
                f"Bind it to the member role: kubectl create rolebinding {self._spec.ring}-member "
                f"--namespace {self._namespace} --clusterrole vnodeslice-member "
                "--serviceaccount NAMESPACE:ACCOUNT"
            )
        if create_ring:
            await self._create_ring()

    async def ring(self) -> kinds.Ring:
        name, namespace = self._spec.ring, self._namespace
        try:
            return msgspec.json.decode(await self._call("GET", "rings", name), type=kinds.Ring)
        except ApiError as error:
            if error.code != 404 or error.reason != "NotFound":
                raise
        spec = ", spec: {shardBy: UID}" if self._by_uid else ""
        manifest = f"{{apiVersion: {API_VERSION}, kind: Ring, metadata: {{name: {name}}}{spec}}}"
        raise NotYet(
            f"the Ring {namespace}/{name}, which does not exist. Pass create_ring=True, or create it: "
            f"printf '%s\\n' --- '{manifest}' | kubectl create --namespace {namespace} --filename -"
        )

    async def register(self, ring: kinds.Ring) -> Registration:
        if ring.metadata.deletion_timestamp:
            raise NotYet(f"a new Ring {self._namespace}/{self._spec.ring}, as the old one is being deleted")
        if self._by_uid and ring.spec.shard_by != "UID":
            raise ConfigurationError(
                f"shard_selector=True needs a Ring with shardBy: UID, which API servers can filter by, "
                f"but {self._namespace}/{self._spec.ring} is sharded by {ring.spec.shard_by}"
            )
        # After an attempt of unknown outcome keep the name, or a twin would be given slices and sit on them.
        self._name = self._name or _new_name(self._spec.identity)
        spec = msgspec.structs.replace(self._spec, ring_uid=ring.metadata.uid)
        wanted = kinds.Member(
            api_version=API_VERSION, kind="Member", metadata=ObjectMeta(name=self._name), spec=spec
        )
        sent_at: float | None = _clock.now()
        try:
            body = await self._call("POST", "members", body=wanted)
        except ApiError as error:
            if error.code == 403 and "terminat" in error.message:
                raise NotYet(f"the namespace {self._namespace!r}, which is being deleted") from None
            if error.reason != "AlreadyExists":
                raise
            body, sent_at = await self._call("GET", "members", self._name), None
        self._name = ""
        member = msgspec.json.decode(body, type=kinds.Member)
        if member.spec.ring_uid != ring.metadata.uid:
            raise NotYet("a new registration, as the Ring has been made anew")
        lease = Lease(member.status.lease_duration_seconds)
        if sent_at is not None:
            lease.renewed(sent_at, lease.duration)
        return Registration(kinds.MemberReference(name=member.metadata.name, uid=member.metadata.uid), lease)

    async def ask_to_leave(self, member: kinds.MemberReference) -> None:
        options = {"apiVersion": "v1", "kind": "DeleteOptions", "preconditions": {"uid": member.uid}}
        try:
            await self._call("DELETE", "members", member.name, options)
        except ApiError as error:
            if error.code not in (404, 409):
                raise

    async def _create_ring(self) -> None:
        try:
            await self.ring()
        except NotYet:
            ring = {"apiVersion": API_VERSION, "kind": "Ring", "metadata": {"name": self._spec.ring}}
            spec = {"shardBy": "UID"} if self._by_uid else {}
            try:
                await self._call("POST", "rings", body={**ring, "spec": spec})
            except ApiError as error:
                if error.code in (403, 404):
                    raise ConfigurationError(
                        f"create_ring=True cannot create the Ring: {error}. It needs the namespace, and the "
                        "verb create on rings, which the member role does not give"
                    ) from None
                if error.code != 409:
                    raise

    async def _call(self, method: str, plural: str, name: str = "", body: object = None) -> bytes:
        return await self._connection.request(
            method,
            resource_path(plural, self._namespace, name),
            body=None if body is None else msgspec.json.encode(body),
            timeout=_TIMEOUT_SECONDS,
        )


def _new_name(identity: str) -> str:
    stem = re.sub(r"[^a-z0-9]+", "-", identity.lower())[:200].strip("-") or "member"
    return f"{stem}-{''.join(secrets.choice('bcdfghjklmnpqrstvwxz2456789') for _ in range(6))}"
