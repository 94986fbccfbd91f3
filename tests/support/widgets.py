"""A Widget kind that exists only in tests, and helpers that write and read it in the storage layer."""

import asyncio
import contextlib
import uuid

from vnodeslice._api.meta import Object, ObjectMeta
from vnodeslice_server.machinery.selectors import parse_fields, parse_labels
from vnodeslice_server.storage.entries import Selection, StoredKind
from vnodeslice_server.storage.etcd import Etcd
from vnodeslice_server.storage.options import EtcdOptions
from vnodeslice_server.storage.records import GuardedWrite
from vnodeslice_server.storage.store import Store


class Widget(Object, frozen=True, kw_only=True):
    colour: str = ""


WIDGETS = StoredKind("widgets", Widget, {"colour": lambda obj: (obj.colour,)}, indexed=("colour",))


def widget(key, colour="", **labels):
    namespace, _, name = key.rpartition("/")
    return Widget(metadata=ObjectMeta(name=name, namespace=namespace or "ns", labels=labels), colour=colour)


def select(namespace="", labels="", fields=""):
    return Selection(WIDGETS, namespace, parse_labels(labels) or None, parse_fields(fields))


def connect(sandbox, prefix=None, addresses=None):
    return Etcd(etcd_options(sandbox, prefix, addresses))


def etcd_options(sandbox, prefix=None, addresses=None):
    pki = sandbox.pki
    return EtcdOptions(
        addresses or [sandbox.url("etcd-0").removeprefix("https://")],
        prefix or f"/test-{uuid.uuid4()}",
        pki.etcd_ca.certificate.read_bytes(),
        pki.etcd_client.certificate.read_bytes(),
        pki.etcd_client.key.read_bytes(),
    )


@contextlib.asynccontextmanager
async def reflecting(store):
    """Run the store's reflector, without its status poller, whose requests could hide a fault."""
    task = asyncio.create_task(store._reflector.run())
    try:
        yield store
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


async def loaded(etcd):
    store = Store(etcd, [WIDGETS])
    await store._reflector.load()
    return store


async def put(etcd, key, colour="", **labels):
    """Create or replace a widget, and return the revision."""
    obj = widget(key, colour, **labels)
    return await _write(etcd, WIDGETS.key_of(obj), obj)


async def remove(etcd, key):
    return await _write(etcd, WIDGETS.key_of(widget(key)), None)


async def _write(etcd, key, value):
    records = (await etcd.range(key, key + "\0")).records
    revision = await etcd.commit(GuardedWrite(key, value, records[0].revision if records else 0))
    assert revision
    return revision


async def names(batches):
    return [entry.obj.metadata.name async for batch in batches for entry in batch]


def take_events(watcher):
    """Take a watcher's backlog, as tuples of the event type, the name and the resourceVersion."""
    shown = [(change, event.shown(change).obj.metadata) for change, event in watcher.take_all()]
    return [(change, meta.name, int(meta.resource_version)) for change, meta in shown]
