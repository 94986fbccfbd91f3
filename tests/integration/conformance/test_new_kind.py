"""The generic registry on a real etcd, with a kind that has only a type and an empty strategy."""

import pytest

from tests.support.widgets import WIDGETS, connect, loaded, reflecting
from vnodeslice_server.machinery.errors import StatusError
from vnodeslice_server.machinery.openapi import openapi_v3
from vnodeslice_server.registry import registry as registry_module
from vnodeslice_server.registry.documents import FieldCheck
from vnodeslice_server.registry.lifecycle import DeleteOptions
from vnodeslice_server.registry.registry import Registry
from vnodeslice_server.registry.strategy import Caller, Strategy, describe

CALLER = Caller("user", "manager")


class WidgetStrategy(Strategy):
    stored = WIDGETS
    info = describe(WIDGETS)


@pytest.fixture
async def widgets(sandbox):
    async def active(namespace):
        return "Active"

    etcd = connect(sandbox)
    async with reflecting(await loaded(etcd)) as store:
        yield Registry(WidgetStrategy(), store, active)
    await etcd.close()


async def create(widgets, **metadata):
    return (await widgets.create("ns", {"metadata": metadata}, CALLER, FieldCheck())).obj


async def test_a_new_kind_supports_create_patch_delete_and_openapi(widgets):
    await create(widgets, name="a")
    patched = await widgets.patch("ns", "a", lambda old: {**old, "colour": "red"}, CALLER, FieldCheck())
    assert (patched.obj.colour, patched.obj.metadata.generation) == ("red", 2)
    assert patched.obj.metadata.managed_fields == []  # Its create set no field, so it is not tracked.
    assert (await widgets.delete("ns", "a", DeleteOptions(), CALLER)).gone
    assert await widgets.store.get(WIDGETS, "ns", "a") is None
    assert "io.k8s.loadbalance.v1.Widget" in openapi_v3([WidgetStrategy.info])["components"]["schemas"]


@pytest.mark.parametrize("collisions", [7, 8])
async def test_a_generated_name_is_tried_eight_times(widgets, monkeypatch, collisions):
    await create(widgets, name="w-bbbbb")
    suffixes = iter(["bbbbb"] * collisions + ["ccccc"])
    monkeypatch.setattr(registry_module.random, "choices", lambda alphabet, k: next(suffixes))
    if collisions < 8:
        assert (await create(widgets, generateName="w-")).metadata.name == "w-ccccc"
    else:
        with pytest.raises(StatusError) as raised:
            await create(widgets, generateName="w-")
        assert (raised.value.reason, raised.value.retry_after_seconds) == ("AlreadyExists", 1)
