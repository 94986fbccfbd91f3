"""Children's owners, the options of writes, and how their errors are counted."""

import asyncio
import base64
import contextlib
import logging
import ssl

import pytest
from aiohttp import web

from tests.support import API, wait_for_async
from tests.support.operators import Account, manifest, run_once
from vnodeslice import AlreadyOwned, ApiError, Resource, Unreachable, VnodesliceError
from vnodeslice_certs import issue, new_authority

WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"


@pytest.fixture(autouse=True)
def ring(env):
    env.create_ring(slices=2, drainTimeoutSeconds=20)
    env.create("a")


def secret(name="child", **data):
    return manifest("Secret", name, stringData=data)


def owners(env, name="child"):
    return [
        each["name"] for each in env.api.read(f"{env.secrets}/{name}")["metadata"].get("ownerReferences", [])
    ]


@pytest.mark.parametrize("owns", [[], ["v1/secrets"]], ids=["uncached", "cached"])
async def test_of_parents_that_apply_one_child_at_once_one_owns_it_and_the_others_are_told(env, owns):
    together, outcomes = asyncio.Barrier(4), {}

    async def reconcile(request):
        if request.name not in outcomes:
            await together.wait()
            try:
                await request.apply(secret(parent=request.name))
                outcomes[request.name] = request.name
            except AlreadyOwned as error:
                outcomes[request.name] = error.owner["name"]
            except ApiError:  # The cache showed the child, and so the conflict is for the next reconcile.
                outcomes[request.name] = owners(env)[0]

    env.create(*"bcd")
    await env.start(reconcile, owns=owns)
    await wait_for_async(lambda: len(outcomes) == 4, "all four applies")
    (owner,) = owners(env)
    assert set(outcomes.values()) == {owner}
    assert base64.b64decode(env.api.read(f"{env.secrets}/child")["data"]["parent"]).decode() == owner


async def test_an_ownerless_object_is_adopted_only_if_allowed_even_without_the_right_to_get(sandbox, env):
    async def handler(request):
        with pytest.raises(AlreadyOwned, match="has no controller") as raised:
            await request.apply(secret("theirs"), adopt=False)
        assert (raised.value.owner, owners(env, "theirs")) == (None, [])
        for value in "12":
            await request.apply(secret("new", n=value), adopt=False)
        await request.apply(secret("theirs"))
        with pytest.raises(ValueError, match="adopt=False"):
            await request.apply(secret("new"), adopt=False, owned=False)

    account = Account(sandbox, env)
    account.grant("list watch", "configmaps")
    account.grant("create patch", "secrets")
    env.api.create(env.secrets, secret("theirs"))
    await run_once(env, handler, kubeconfig=account.kubeconfig)
    assert owners(env, "new") == owners(env, "theirs") == ["a"]


async def test_a_child_that_is_made_between_the_check_and_the_apply_is_not_overwritten(env, proxy):
    async def somebody_is_faster(request):
        env.api.create(env.secrets, secret(theirs="1"))
        return await proxy.forward(request)

    proxy.inject("secrets", somebody_is_faster, lambda request: request.method == "PATCH", times=1)
    with pytest.raises(AlreadyOwned):
        await run_once(env, lambda r: r.apply(secret(ours="1"), adopt=False), kubeconfig=proxy.kubeconfig)
    assert list(env.api.read(f"{env.secrets}/child")["data"]) == ["theirs"]


async def test_an_object_as_it_was_read_and_a_kind_of_an_aggregated_server_can_be_applied(env):
    async def handler(request):
        await request.apply(secret(n="1"))
        await request.apply({**await request.get("v1/secrets", "child"), "data": {"n": "Mg=="}})
        for weight in (1, 2):
            ring = {"kind": "Ring", "metadata": {"name": "child"}, "spec": {"settleSeconds": weight}}
            await request.apply({"apiVersion": API.removeprefix("/apis/"), **ring})

    await run_once(env, handler)
    assert env.api.read(f"{env.secrets}/child")["data"] == {"n": "Mg=="}
    assert env.api.read(f"{env.base}/rings/child")["spec"]["settleSeconds"] == 2


async def test_field_managers_propagation_and_subresources(env):
    pods = f"/api/v1/namespaces/{env.namespace}/pods"

    async def handler(request):
        await request.apply(secret(first="1"))
        child = await request.apply(secret(second="2"), field_manager="for-the-call")
        assert child["data"].keys() == {"first", "second"}
        assert {each["manager"] for each in child["metadata"]["managedFields"]} == {"ours", "for-the-call"}
        assert (await request.delete(child, propagation="Orphan"))["metadata"]["finalizers"] == ["orphan"]
        with pytest.raises(ValueError, match="propagation must be"):
            await request.delete(child, propagation="orphan")

        eviction = {"apiVersion": "policy/v1", "kind": "Eviction"}
        await request.create({**eviction, "metadata": {"name": "one"}}, subresource="eviction")
        await request.create(eviction, subresource="eviction", of=await request.get("v1/pods", "two"))

    for name in ("one", "two"):
        env.api.create(
            pods, {"metadata": {"name": name}, "spec": {"containers": [{"name": "c", "image": "i"}]}}
        )
    await run_once(env, handler, field_manager="ours")
    assert env.api.read(pods)["items"] == []


LASTING = {
    "a missing namespace": lambda request: request.create(
        {**secret(), "metadata": {"name": "s", "namespace": "no-such-namespace"}}, owned=False
    ),
    "an object that never was": lambda request: request.patch({"data": {}}, of=request.missing),
    "another's object": lambda request: request.create(secret("theirs")),
    "another manager's field": lambda request: request.apply(
        manifest("Secret", "theirs", data={"n": "Mg=="}), owned=False, force=False
    ),
}


async def test_an_error_that_will_not_pass_is_logged_at_once_and_a_race_is_not(env, caplog):
    results = {}

    async def reconcile(request):
        request.missing = {**secret(), "metadata": {"name": "missing", "namespace": env.namespace}}
        if request.name == "a":
            env.api.merge(f"{env.config_maps}/a", {"data": {"n": "1"}})
            await request.patch({"data": {"n": "2"}})
        await LASTING[request.object["data"]["case"]](request)

    env.api.create(env.secrets, secret("theirs", n="1"))
    for index, case in enumerate(LASTING):
        env.create(f"case-{index}", data={"case": case})
    controller = env.controller(reconcile, backoff=(600, 600), predicate=lambda old, new: old is None)
    controller._dispatcher.on_reconciled = lambda result, _: results.update(
        {result: results.get(result, 0) + 1}
    )
    await env.join(controller.member)
    await wait_for_async(lambda: sum(results.values()) == 5, "one attempt of each key")
    assert results == {"error": 4, "conflict": 1}
    errors = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert sorted(record.key for record in errors) == [f"{env.namespace}/case-{index}" for index in range(4)]
    assert all(record.controller == "v1/configmaps" and record.token > 0 for record in errors)


async def test_a_write_that_is_never_awaited_fails_the_work(env, caplog):
    async def reconcile(request):
        request.patch({"data": {"n": "1"}})

    member = (await env.start(reconcile)).member
    await wait_for_async(lambda: "patch() was never awaited" in caplog.text, "the error")
    with pytest.raises(RuntimeError, match=r"create\(\) was never awaited"):
        async with member.hold("any", wait=True) as held:
            held.create(secret())


async def test_mistakes_that_the_server_accepts_are_logged_once(env, caplog):
    async def handler(request):
        for _ in range(2):
            await request.patch({"dta": {"n": "1"}})
            await request.apply(secret())
            await request.patch(
                {"status": {"phase": "Terminating"}}, of=await request.get("v1/namespaces", env.namespace)
            )
        await request.apply({**secret(), "metadata": {"name": "labelled", "labels": {"ours": "yes"}}})

    await run_once(env, handler, owns=[Resource("v1/secrets", label_selector="ours=yes")])
    typo, child, status = (each.message for each in caplog.records if each.levelno >= logging.WARNING)
    assert "unknown field" in typo and "dta" in typo
    assert "do not match 'ours=yes' in owns=" in child
    assert "did not keep the status in a patch of a Namespace. Use patch_status" in status


@contextlib.asynccontextmanager
async def webhook_that_waits(env, folder):
    """It holds each Secret with the label `slow` until `admit` is set."""

    async def review(request):
        body = await request.json()
        if not body["request"]["dryRun"]:
            hook.asked.set()
            await hook.admit.wait()
        hook.is_called = True
        return web.json_response({**body, "response": {"uid": body["request"]["uid"], "allowed": True}})

    authority = new_authority("webhook")
    pair, tls = issue(authority, "webhook", hosts=["127.0.0.1"]), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    (folder / "webhook.pem").write_bytes(pair.certificate_pem + pair.key_pem)
    tls.load_cert_chain(folder / "webhook.pem")
    hook = type("Hook", (), {"asked": asyncio.Event(), "admit": asyncio.Event(), "is_called": False})
    app = web.Application()
    app.router.add_post("/", review)
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    webhook = {
        "name": "slow.example.com",
        "clientConfig": {
            "url": f"https://127.0.0.1:{runner.addresses[0][1]}/",
            "caBundle": base64.b64encode(authority.certificate_pem).decode(),
        },
        "rules": [
            {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["secrets"]}
        ],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": env.namespace}},
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "timeoutSeconds": 30,
    }
    env.api.create(WEBHOOKS, {"metadata": {"name": env.namespace}, "webhooks": [webhook]})

    async def is_called():
        await asyncio.to_thread(env.api.post, env.secrets, json=secret("probe"), params={"dryRun": "All"})
        return hook.is_called

    try:
        await wait_for_async(is_called, "the webhook to take effect")
        yield hook
    finally:
        env.api.delete(f"{WEBHOOKS}/{env.namespace}")
        await runner.cleanup()


async def test_a_slow_webhook_is_explained_and_a_longer_timeout_outlasts_it_and_holds_the_slice(
    env, tmp_path
):
    env.create_ring("short", slices=1, leaseDurationSeconds=4)
    body = {**secret(), "metadata": {"name": "child", "namespace": env.namespace}}
    async with webhook_that_waits(env, tmp_path) as hook:
        member = await env.join(env.controller(print, ring="short", write_timeout=12).member)
        hasty = await env.join(env.controller(print).member)

        async def create(member, **options):
            async with member.hold("any", wait=True) as held:
                return await held.create(body, **options)

        slow = asyncio.create_task(create(member))
        await hook.asked.wait()
        member.leave()
        # By the time that this has failed, the other write has outlasted the default timeout of its ring.
        with pytest.raises((ApiError, Unreachable), match=r"The write had 2 s\. .* timeout=") as raised:
            await create(hasty, timeout=2)
        assert isinstance(raised.value, VnodesliceError)
        assert member._machine.gate.owned
        hook.admit.set()
        assert (await slow)["metadata"]["name"] == "child"


async def test_a_slice_stays_while_an_outside_write_may_still_land(env):
    member = await env.join(env.member())
    async with member.hold("any", wait=True) as held:
        writes = held._backend._hold.ownership.writes
        with held.outside_write() as seconds:
            assert 1 < seconds <= 4.5
        assert not writes
        with pytest.raises(TimeoutError), held.outside_write(timeout=0.5):
            raise TimeoutError
        assert [write.timeout for write in writes] == [0.5]
