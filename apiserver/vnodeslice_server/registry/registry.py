"""Serves the writes of one kind: it reads the object, applies `lifecycle`, and does a compare-and-swap."""

import asyncio
import random
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, NamedTuple

from vnodeslice_server.machinery import errors, field_manager
from vnodeslice_server.machinery.errors import ResourceOrKind, StatusError, escaped
from vnodeslice_server.machinery.schema import schema_of
from vnodeslice_server.registry import lifecycle
from vnodeslice_server.registry.documents import (
    Document,
    FieldCheck,
    accept,
    check_types,
    check_values,
    typed,
)
from vnodeslice_server.registry.lifecycle import DeleteOptions
from vnodeslice_server.registry.object_budgets import ObjectBudgets, Reservation
from vnodeslice_server.registry.strategy import Caller, Strategy, as_document, timestamp
from vnodeslice_server.storage.entries import CacheEntry
from vnodeslice_server.storage.records import GuardedWrite, ObjectT, with_metadata
from vnodeslice_server.storage.store import Store

NamespacePhase = Callable[[str], Awaitable[str | None]]
"""A function that returns a namespace's phase in the cluster, or None if the namespace does not exist."""

MAX_OBJECT_BYTES = 1_500_000
_ATTEMPTS = 32
_NAME_ATTEMPTS = 8
_NAME_ALPHABET = "bcdfghjklmnpqrstvwxz2456789"
_NAME_SUFFIX_LENGTH = 5


class Deletion(NamedTuple, Generic[ObjectT]):
    entry: CacheEntry[ObjectT]
    gone: bool


class Registry(Generic[ObjectT]):
    def __init__(
        self,
        strategy: Strategy[ObjectT],
        store: Store,
        namespace_phase: NamespacePhase,
        budgets: ObjectBudgets | None = None,
        creating: Callable[[ObjectT], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """Each create runs inside `creating`, which may refuse it."""
        self.strategy = strategy
        self.store = store
        self.schema = schema_of(strategy.info.type)
        self._namespace_phase = namespace_phase
        self._budgets = budgets
        self._creating = creating

    async def create(
        self, namespace: str, value: Any, caller: Caller, check: FieldCheck
    ) -> CacheEntry[ObjectT]:
        obj = self._with_managed_fields(accept(self.strategy.info, value, namespace, "", check), None, caller)
        if obj.metadata.name or not obj.metadata.generate_name:
            return await self._insert(obj, caller)
        for _ in range(_NAME_ATTEMPTS):
            try:
                return await self._insert(with_metadata(obj, name=self._generated_name(obj)), caller)
            except StatusError as error:
                if error.reason != "AlreadyExists":
                    raise
                failure = error
        message = f"{failure.message}, the server was not able to generate a unique name for the object"
        raise StatusError(409, "AlreadyExists", message, {**failure.details, "retryAfterSeconds": 1})

    async def update(
        self, namespace: str, name: str, value: Any, caller: Caller, check: FieldCheck
    ) -> CacheEntry[ObjectT]:
        document = accept(self.strategy.info, value, namespace, name, check)

        def replaced(old: ObjectT) -> ObjectT:
            lifecycle.require_uid(self.strategy, old, document["metadata"].get("uid"))
            return self._with_managed_fields(document, old, caller)

        return await self._update_with_retries(namespace, name, caller, replaced)

    async def patch(
        self, namespace: str, name: str, patch: Callable[[Document], Any], caller: Caller, check: FieldCheck
    ) -> CacheEntry[ObjectT]:
        def patched(old: ObjectT) -> ObjectT:
            document = accept(self.strategy.info, patch(as_document(old)), namespace, name, check)
            return _at_version_of(old, self._with_managed_fields(document, old, caller))

        return await self._update_with_retries(namespace, name, caller, patched)

    async def apply(
        self,
        namespace: str,
        name: str,
        value: Any,
        caller: Caller,
        check: FieldCheck,
        *,
        force: bool,
        authorize_create: Callable[[], Awaitable[None]],
    ) -> tuple[CacheEntry[ObjectT], bool]:
        """Do a server-side apply. Return the resulting object, and whether it was created."""
        config = accept(self.strategy.info, value, namespace, name, check)
        if not value.get("apiVersion") or not value.get("kind"):
            raise errors.bad_request("an apply patch must name its apiVersion and kind")
        check_values(config)
        check_types(self.strategy.info, config)

        def applied(old: ObjectT | None) -> ObjectT:
            live = as_document(old) if old else None
            merged = field_manager.apply(
                self.schema, live, config, manager=caller.manager, force=force, now=timestamp()
            )
            return self._typed(merged)

        async for _ in _attempts():
            if old := await self.store.get(self.strategy.stored, namespace, name):
                if entry := await self._try_update(old, _at_version_of(old.obj, applied(old.obj)), caller):
                    return entry, False
                continue
            if "create" not in self.strategy.info.verbs:
                raise errors.not_found(self.strategy.resource, name)
            if uid := config["metadata"].get("uid"):
                why = (
                    f"uid mismatch: the provided object specified uid {escaped(str(uid))}, "
                    "and no existing object was found"
                )
                raise errors.conflict(self.strategy.resource, name, why)
            await authorize_create()
            try:
                return await self._insert(with_metadata(applied(None), resource_version=""), caller), True
            except StatusError as error:
                if error.reason != "AlreadyExists":
                    raise
        raise self._too_many_conflicts(name)

    async def delete(
        self, namespace: str, name: str, options: DeleteOptions, caller: Caller
    ) -> Deletion[ObjectT]:
        async for _ in _attempts():
            old = await self._existing(namespace, name)
            remaining = lifecycle.deleted(self.strategy, old.obj, options, timestamp())
            if entry := await self._write(old, remaining, caller):
                return Deletion(entry, gone=remaining is None)
        raise self._too_many_conflicts(name)

    async def _insert(self, obj: ObjectT, caller: Caller) -> CacheEntry[ObjectT]:
        obj = lifecycle.created(self.strategy, obj, str(uuid.uuid4()), timestamp())
        with self._creating(obj):
            return await self._store_new(obj, caller)

    async def _store_new(self, obj: ObjectT, caller: Caller) -> CacheEntry[ObjectT]:
        strategy, namespace, name = self.strategy, obj.metadata.namespace, obj.metadata.name
        key = strategy.stored.key(namespace, name)
        unstored = _within_size_limit(key, obj)
        await self._require_active_namespace(namespace, name)
        async for _ in _attempts():
            if existing := await self.store.get(strategy.stored, namespace, name):
                terminating = bool(existing.obj.metadata.deletion_timestamp)
                raise errors.already_exists(strategy.resource, name, terminating=terminating)
            with self._reserve(None, unstored) as reservation:
                new, guards, lease = await strategy.admit(obj, caller, self.store)
                if caller.dry_run:
                    return CacheEntry.of(key, new, 0)
                write = GuardedWrite(key, new, 0, (*guards, *reservation.guards), lease)
                if revision := await self.store.commit(write):
                    reservation.committed = True
                    return CacheEntry.of(key, new, revision, revision, lease)
            if lease:
                await self.store.revoke(lease)
        raise self._too_many_conflicts(name)

    async def _update_with_retries(
        self, namespace: str, name: str, caller: Caller, change: Callable[[ObjectT], ObjectT]
    ) -> CacheEntry[ObjectT]:
        async for _ in _attempts():
            old = await self._existing(namespace, name)
            if entry := await self._try_update(old, change(old.obj), caller):
                return entry
        raise self._too_many_conflicts(name)

    async def _try_update(
        self, old: CacheEntry[ObjectT], sent: ObjectT, caller: Caller
    ) -> CacheEntry[ObjectT] | None:
        new = lifecycle.updated(self.strategy, sent, old.obj)
        if not lifecycle.is_finalized(new):
            with self._reserve(old, _within_size_limit(old.key, new, old.revision)) as reservation:
                entry = await self._write(old, new, caller)
                reservation.committed = entry is not None and entry.revision != old.revision
                return entry
        # The update that removes the last finalizer is never stored. The object is deleted instead.
        return await self._write(old, None, caller) and CacheEntry.of(old.key, new, old.revision)

    async def _write(
        self, old: CacheEntry[ObjectT], new: ObjectT | None, caller: Caller
    ) -> CacheEntry[ObjectT] | None:
        """Return the entry to respond with, or None if another writer changed the object first."""
        if new == old.obj:
            return old
        revision = old.revision if caller.dry_run else await self.store.commit(old.replaced_by(new))
        if revision is None:
            return None
        return CacheEntry.of(old.key, new or old.obj, revision, old.create_revision, old.lease)

    def _reserve(
        self, old: CacheEntry[ObjectT] | None, new: CacheEntry[ObjectT]
    ) -> AbstractContextManager[Reservation]:
        if self._budgets is None:
            return nullcontext(Reservation(new.obj.metadata.namespace, []))
        return self._budgets.reserve(self.strategy.resource, old, new, time.monotonic())

    def _too_many_conflicts(self, name: str) -> StatusError:
        return errors.conflict(self.strategy.resource, name, "the object keeps changing; please try again")

    async def _existing(self, namespace: str, name: str) -> CacheEntry[ObjectT]:
        if entry := await self.store.get(self.strategy.stored, namespace, name):
            return entry
        raise errors.not_found(self.strategy.resource, name)

    async def _require_active_namespace(self, namespace: str, name: str) -> None:
        """kube-apiserver runs no admission for an aggregated API, so the server does this check itself."""
        phase = await self._namespace_phase(namespace)
        if phase is None:
            raise errors.not_found(ResourceOrKind("", "namespaces"), namespace)
        if phase == "Terminating":
            why = f"unable to create new content in namespace {namespace} because it is being terminated"
            refusal = errors.forbidden(self.strategy.resource, name, why)
            message = f"namespace {namespace} is being terminated"
            refusal.details["causes"] = [
                {"reason": "NamespaceTerminating", "message": message, "field": "metadata.namespace"}
            ]
            raise refusal

    def _typed(self, document: Document) -> ObjectT:
        check_values(document)
        return typed(self.strategy.info, self.strategy.stored.type, document)

    def _with_managed_fields(self, document: Document, old: ObjectT | None, caller: Caller) -> ObjectT:
        """Return the typed object, with its managedFields updated for this caller."""
        new, live = as_document(self._typed(document)), as_document(old) if old else None
        return self._typed(
            field_manager.record_update(self.schema, live, new, manager=caller.manager, now=timestamp())
        )

    def _generated_name(self, obj: ObjectT) -> str:
        suffix = "".join(random.choices(_NAME_ALPHABET, k=_NAME_SUFFIX_LENGTH))
        return obj.metadata.generate_name[: self.strategy.max_name_prefix] + suffix


async def _attempts() -> AsyncIterator[int]:
    """Yield the attempts of a compare-and-swap loop. Jittered pauses keep competing writers apart."""
    for attempt in range(_ATTEMPTS):
        yield attempt
        await asyncio.sleep(random.uniform(0, 0.005 * attempt))


def _at_version_of(old: ObjectT, new: ObjectT) -> ObjectT:
    """A patch without a resourceVersion applies to the latest version of the object."""
    return with_metadata(new, resource_version=new.metadata.resource_version or old.metadata.resource_version)


def _within_size_limit(key: str, obj: ObjectT, revision: int = 0) -> CacheEntry[ObjectT]:
    entry = CacheEntry.of(key, obj, revision)
    if len(entry.encoded) > MAX_OBJECT_BYTES:
        raise errors.too_large(f"an object may take at most {MAX_OBJECT_BYTES} bytes")
    return entry
