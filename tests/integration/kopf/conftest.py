"""Runs kopf operators in the test's process, each on a thread, as kopf takes over a whole event loop."""

import asyncio
import contextlib
import threading
import uuid
from collections import namedtuple

import kopf
import pytest
import yaml

import vnodeslice_kopf
from tests.support import wait_for, wait_for_async

CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
Call = namedtuple("Call", "replica handler name detail")


class Replica:
    """`on` has kopf's decorators for this replica's registry, and `note` records a call in the fleet."""

    def __init__(self, fleet, name, define, kubeconfig, member_options, options):
        self.name = name
        self.fleet = fleet
        self.member = fleet.env.member(identity=name, kubeconfig=kubeconfig, **member_options)
        self.registry = kopf.OperatorRegistry()
        self.settings = kopf.OperatorSettings()
        self.settings.posting.enabled = False
        self.settings.execution.max_workers = 64
        self.error = None
        self._loop, self._stop = asyncio.new_event_loop(), asyncio.Event()
        config = yaml.safe_load(kubeconfig.read_text())
        connection = kopf.ConnectionInfo(
            server=config["clusters"][0]["cluster"]["server"],
            ca_path=str(fleet.sandbox.pki.cluster_ca.certificate),
            token=config["users"][0]["user"]["token"],
        )
        kopf.on.login(registry=self.registry, id="login")(lambda **_: connection)
        define(self)
        options = {"namespaces": [fleet.env.namespace], **options}
        self._thread = threading.Thread(target=self._run, args=(options,), daemon=True)
        self._thread.start()

    def on(self, decorator, *resource, **options):
        return decorator(*(resource or ("", "v1", "configmaps")), registry=self.registry, **options)

    def note(self, handler, name, detail=None):
        self.fleet.calls.append(Call(self.name, handler, name, detail))

    def _run(self, options):
        own = {"registry": self.registry, "settings": self.settings, "stop_flag": self._stop}
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(vnodeslice_kopf.operator(self.member, **own, **options))
        except BaseException as error:
            self.error = error

    async def ended(self):
        """Return the error with which the operator has ended, if any."""
        await wait_for_async(lambda: not self._thread.is_alive(), f"{self.name} to end")
        error, self.error = self.error, None
        return error

    async def stop(self):
        with contextlib.suppress(RuntimeError):  # The loop may have ended.
            self._loop.call_soon_threadsafe(self._stop.set)
        if error := await self.ended():
            raise error


class Fleet:
    def __init__(self, env, sandbox):
        self.env, self.sandbox = env, sandbox
        self.calls = []
        self.replicas = []

    def start(self, define, *, kubeconfig=None, member=None, **options):
        name = "abcdefgh"[len(self.replicas)]
        kubeconfig = kubeconfig or self.sandbox.kubeconfig
        self.replicas.append(Replica(self, name, define, kubeconfig, member or {}, options))
        return self.replicas[-1]

    async def join(self, define, **options):
        """Start a replica, and wait until it works on its share."""
        replica = self.start(define, **options)
        await wait_for_async(lambda: replica.member.name or replica.error, "the replica to join")
        assert replica.error is None
        members = [each.member for each in self.replicas if not each.member.leaving]
        await self.env.settled(*members)
        keys = [str(uuid.UUID(int=7**number % 2**128)) for number in range(200)]
        await wait_for_async(
            lambda: all(any(member.owns(key) for member in members) for key in keys), "the slices to open"
        )
        return replica

    def names(self, handler, replica=None):
        calls = (call for call in self.calls if call.handler == handler)
        return sorted(call.name for call in calls if replica is None or call.replica == replica.name)

    async def until(self, handler, names, replica=None):
        await wait_for_async(
            lambda: set(self.names(handler, replica)) >= set(names), f"{handler} to be called for {names}"
        )


@pytest.fixture
async def fleet(env, sandbox):
    fleet = Fleet(env, sandbox)
    yield fleet
    await asyncio.gather(*(replica.stop() for replica in fleet.replicas))


class Things:
    """A custom resource with a group of its own. Its objects have a status subresource and no schema."""

    def __init__(self, api, namespace):
        self.api, self.group = api, f"g{uuid.uuid4().hex[:8]}.example.com"
        self.selector = self.group, "v1", "things"
        self.path = f"/apis/{self.group}/v1/namespaces/{namespace}/things"
        self._definition = f"{CRDS}/things.{self.group}"

    def define(self):
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        version = {"name": "v1", "served": True, "storage": True, "subresources": {"status": {}}}
        spec = {"group": self.group, "scope": "Namespaced", "names": {"plural": "things", "kind": "Thing"}}
        spec["versions"] = [{**version, "schema": schema}]
        self.api.create(CRDS, {"metadata": {"name": f"things.{self.group}"}, "spec": spec})
        wait_for(lambda: self.api.get(self.path).ok, "the CRD to be served")
        wait_for(lambda: self.group in self.api.get("/apis").text, "the CRD to be discovered")

    def undefine(self):
        self.api.delete(self._definition)

    def is_defined(self):
        return self.api.get(self._definition).ok

    def body(self, name, **spec):
        return {"apiVersion": f"{self.group}/v1", "kind": "Thing", "metadata": {"name": name}, "spec": spec}

    def create(self, *names, **spec):
        for name in names:
            self.api.create(self.path, self.body(name, **spec))


@pytest.fixture
def things(api, namespace):
    things = Things(api, namespace)
    yield things
    things.undefine()
