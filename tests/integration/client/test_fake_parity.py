"""The same handlers run on FakeRequest and in a real Controller, and must see and store the same."""

import inspect
from collections import Counter

import pytest

from tests.integration.client import parity_handlers as handlers
from tests.integration.client.parity_handlers import GADGETS, GROUP, MAPS, SECRETS, TRINKETS, gadget
from tests.support import Api, wait_for, wait_for_async
from vnodeslice.testing import FakeRequest, RecordedEvent

COMPARED = [GADGETS, TRINKETS, MAPS, SECRETS]
UNPREDICTABLE = {"uid", "resourceVersion", "deletionTimestamp", "lastTransitionTime"}
NOT_MODELLED = {"managedFields", "creationTimestamp", "deletionGracePeriodSeconds"}


@pytest.fixture(scope="module", autouse=True)
def custom_resources(sandbox):
    definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    with Api(sandbox) as api:
        for kind, subresources in (("Gadget", {"status": {}}), ("Trinket", {})):
            plural = f"{kind.lower()}s"
            version = {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": schema,
                "subresources": subresources,
            }
            spec = {"group": GROUP, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
            api.create(
                definitions,
                {"metadata": {"name": f"{plural}.{GROUP}"}, "spec": spec | {"versions": [version]}},
            )

        def served():
            reply = api.get(f"/apis/{GROUP}/v1")
            return reply.ok and {each["name"] for each in reply.json()["resources"]} >= {
                "gadgets",
                "trinkets",
            }

        wait_for(served, "the custom resources to be served")


def path(resource, namespace):
    api_version, _, plural = resource.rpartition("/")
    return f"/{'apis' if '/' in api_version else 'api'}/{api_version}/namespaces/{namespace}/{plural}"


def comparable(value):
    if isinstance(value, list):
        return [comparable(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        k: "set" if k in UNPREDICTABLE else comparable(v) for k, v in value.items() if k not in NOT_MODELLED
    }


class Side:
    """The fake or the real cluster, as somebody other than the handler uses it."""

    def __init__(self, namespace):
        self.namespace, self.elsewhere = namespace, f"{namespace}-elsewhere"

    def placed(self, value):
        namespace = self.elsewhere if value["metadata"].get("namespace") == "elsewhere" else self.namespace
        return value | {"metadata": value["metadata"] | {"namespace": namespace}}

    def bound(self, handler, results):
        """Return a handler for a Controller, which calls this one at the key's first request only."""

        async def on_loop(request):
            if request.name == "own" and not results:
                results.append(await handler(request, self))
                self.last_seen = comparable(request.object)

        def on_thread(request):
            if request.name == "own" and not results:
                result = handler(request, self)
                self.last_seen = comparable(request.object)
                results.append(result)

        return on_loop if inspect.iscoroutinefunction(handler) else on_thread


class Fake(Side):
    def __init__(self, namespace, own, *, children=None, cached=None, objects=None, **options):
        super().__init__(namespace)
        given = {"children": children, "cached": cached, "objects": objects}
        for argument, by_resource in given.items():
            options[argument] = {
                name: map(self.placed, values) for name, values in (by_resource or {}).items()
            }
        self.request = FakeRequest(self.placed(own), **options)

    def store(self, value):
        self.request.store(self.placed(value))

    def remove(self, value):
        self.request.remove(self.placed(value))


class Real(Side):
    def __init__(self, env):
        super().__init__(env.namespace)
        self.api = env.api
        self.api.create("/api/v1/namespaces", {"metadata": {"name": self.elsewhere}})
        env.create_ring()

    def collection(self, value):
        return path(f"{value['apiVersion']}/{value['kind'].lower()}s", value["metadata"]["namespace"])

    def store(self, value):
        value = self.placed(value)
        url = f"{self.collection(value)}/{value['metadata']['name']}"
        if (reply := self.api.get(url)).ok:
            value["metadata"]["resourceVersion"] = reply.json()["metadata"]["resourceVersion"]
            self.api.put(url, json=value).raise_for_status()
        else:
            self.api.create(self.collection(value), value)
        if "status" in value:
            self.api.merge(f"{url}/status", {"status": value["status"]})
        return self.api.read(url)

    def remove(self, value):
        value = self.placed(value)
        self.api.delete(f"{self.collection(value)}/{value['metadata']['name']}").raise_for_status()

    def fill(self, case):
        own = self.store(case.own)
        reference = handlers.controlled_by("own")[0] | {
            "uid": own["metadata"]["uid"],
            "blockOwnerDeletion": True,
        }
        for child in (value for values in case.children.values() for value in values):
            self.store(child | {"metadata": {"ownerReferences": [reference]} | child["metadata"]})
        for values in (*case.cached.values(), *case.objects.values()):
            for value in values:
                self.store(value)

    def stored(self, resource):
        listed = self.api.read(path(resource, self.namespace))
        kind = {"apiVersion": listed["apiVersion"], "kind": listed["kind"].removesuffix("List")}
        return [kind | item for item in listed["items"]]

    def events(self):
        events = [each for each in self.stored("v1/events") if each["involvedObject"]["name"] == "own"]
        return {RecordedEvent(each["reason"], each["message"], each["type"] == "Warning") for each in events}


async def do_nothing(request):
    pass


def take_warnings(caplog):
    warnings = [record.getMessage() for record in caplog.records if record.levelname in ("WARNING", "ERROR")]
    caplog.clear()
    return warnings


@pytest.mark.parametrize("case", handlers.CASES, ids=lambda case: case.handler.__name__)
async def test_a_handler_sees_and_stores_the_same(case, env, caplog):
    options = {"resource": case.resource, "finalizer": case.finalizer}
    given = {"children": case.children, "cached": case.cached, "objects": case.objects}
    fake = Fake(
        env.namespace, case.own, status_subresource=case.resource.name != TRINKETS, **options, **given
    )
    faked = []
    if case.daemon:
        await fake.request.run_daemon(fake.bound(case.handler, faked), sleeps=100)
    else:
        await fake.request.run(fake.bound(case.handler, faked))
    fake_warnings = take_warnings(caplog)

    real, results = Real(env), []
    real.fill(case)
    handler = real.bound(case.handler, results)
    controller = env.controller(do_nothing if case.daemon else handler, owns=list(case.children), **options)
    if case.daemon:
        controller.daemon(handler)
    for resource in case.cached:
        controller.member.informer(resource, sharded=False)
    await env.join(controller.member)
    await wait_for_async(lambda: results or "ERROR" in caplog.text, "the handler to end")

    assert (results, faked) == ([case.expected], [case.expected])
    assert (take_warnings(caplog), len(fake_warnings)) == (fake_warnings, case.warnings)
    assert fake.last_seen == real.last_seen
    for resource in COMPARED:
        assert comparable(await fake.request.list(resource)) == comparable(real.stored(resource))
    await wait_for_async(lambda: real.events() == set(fake.request.events), "the same Events")


async def forgets_to_await(request):
    request.patch_status({"lost": True})


async def returns_something_else(request):
    return 5


@pytest.mark.parametrize(
    ("handler", "message"),
    [
        (forgets_to_await, r"patch_status\(\) was never awaited"),
        (returns_something_else, "None or a Requeue"),
    ],
)
async def test_a_mistake_fails_the_reconcile_in_the_same_words(handler, message, env, caplog):
    with pytest.raises((RuntimeError, TypeError), match=message) as raised:
        await Fake(env.namespace, gadget()).request.run(handler)
    Real(env).store(gadget())
    await env.start(handler, resource=GADGETS)
    await wait_for_async(lambda: f"{raised.typename}: {raised.value}" in caplog.text, "the same error")


async def test_the_same_changes_wake_the_key(env):
    expected = [wakes for _, _, wakes in handlers.CHANGES]
    fake, predicted = Fake(env.namespace, gadget(), objects={MAPS: handlers.WATCHED}), []
    for verb, value, _ in handlers.CHANGES:
        await fake.request.run(handlers.watching)
        predicted.append(fake.request.is_woken_by(fake.placed(value)))
        getattr(fake, verb)(value)
        fake.request = fake.request.again()

    real, runs, woken = Real(env), Counter(), []
    for value in [*handlers.WATCHED, gadget(), gadget("witness")]:
        real.store(value)

    async def reconcile(request):
        if request.name == "own":
            await handlers.watching(request)
        else:
            for namespace in (real.namespace, real.elsewhere):
                await request.list(MAPS, namespace=namespace, watch=True)
        runs[request.name] += 1

    async def witness_has_run(cause):
        before = runs["witness"]
        cause()
        await wait_for_async(lambda: runs["witness"] > before, "the witness to run")

    # The witness depends on every ConfigMap through the same watches. With one worker, a key that was queued
    # together with it has run before the witness runs once more.
    controller = await env.start(reconcile, resource=GADGETS, workers=1)
    await wait_for_async(lambda: len(runs) == 2, "both keys to run")
    for verb, value, _ in handlers.CHANGES:
        before = runs["own"]
        await witness_has_run(lambda verb=verb, value=value: getattr(real, verb)(value))
        await witness_has_run(lambda: controller.enqueue(f"{env.namespace}/witness"))
        woken.append(runs["own"] > before)
    assert (woken, predicted) == (expected, expected)
