"""The handlers that test_fake_parity.py runs on FakeRequest and on a real member, with their right results.

Each gets the request for the Gadget `own`, and `other`, whose `store` and `remove` write as somebody else.
"""

import asyncio
from dataclasses import dataclass, field

from kubernetes.client import V1ConfigMap

from vnodeslice import AlreadyOwned, ApiError, Resource

GROUP = "parity.example.com"
GADGETS, TRINKETS = f"{GROUP}/v1/gadgets", f"{GROUP}/v1/trinkets"  # Trinkets have no status subresource.
MAPS, SECRETS, PODS = "v1/configmaps", "v1/secrets", "v1/pods"
FINALIZER = "example.com/cleanup"
CONFLICT, NOT_FOUND, INVALID = (409, "Conflict"), (404, "NotFound"), (422, "Invalid")


def make(api_version, kind, name, *, metadata, **fields):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, **metadata}, **fields}


def gadget(name="own", size=1, kind="Gadget", status=None, **metadata):
    fields = {"spec": {"size": size}} | ({"status": status} if status else {})
    return make(f"{GROUP}/v1", kind, name, metadata={"generation": 1, **metadata}, **fields)


def config_map(name, data=None, **metadata):
    return make("v1", "ConfigMap", name, metadata=metadata, **({"data": data} if data else {}))


def secret(name, type="Opaque", **metadata):
    return make("v1", "Secret", name, metadata=metadata, type=type)


def controlled_by(name):
    reference = {"apiVersion": f"{GROUP}/v1", "kind": "Gadget", "name": name, "uid": f"uid-of-{name}"}
    return [reference | {"controller": True}]


def names(values):
    return [value["metadata"]["name"] for value in values]


def described(error):
    if isinstance(error, ApiError):
        return error.code, error.reason
    if isinstance(error, AlreadyOwned):
        return "AlreadyOwned", error.owner and error.owner["name"]
    return "ValueError" if isinstance(error, ValueError) else type(error).__name__


async def failure(call):
    try:
        await call
    except Exception as error:
        return described(error)
    return "no error"


@dataclass
class Case:
    handler: object
    expected: object
    own: dict = field(default_factory=gadget)
    resource: Resource = field(default_factory=lambda: Resource(GADGETS))
    finalizer: str | None = None
    children: dict = field(default_factory=dict)
    cached: dict = field(default_factory=dict)
    objects: dict = field(default_factory=dict)
    """An object in the namespace `elsewhere` is put in a second namespace."""
    daemon: bool = False
    warnings: int = 0


CASES = []


def case(expected, **options):
    def register(handler):
        CASES.append(Case(handler, expected, **options))
        return handler

    return register


@case(
    {
        "get": ({"k": "v"}, None, "far", {"k": "v"}),
        "metadata": [["apiVersion", "kind", "metadata"]] * 2,
        "labels": [["a", "b", "c"], ["a"], ["b", "c"], ["a", "b"], ["far"], ["a", "far"]],
        "fields": [["b"], ["a", "c"], ["special"]],
        "errors": ["ValueError", (400, "BadRequest"), "ValueError", "ValueError"],
    },
    objects={
        MAPS: [
            config_map("b", labels={"tier": "db"}),
            config_map("a", {"k": "v"}, labels={"tier": "web", "parity": "reads"}),
            config_map("c"),
            config_map("far", namespace="elsewhere", labels={"tier": "web", "parity": "reads"}),
        ],
        SECRETS: [secret("plain"), secret("special", "example.com/special")],
    },
)
async def reads(request, other):
    only_metadata = Resource(MAPS, metadata_only=True)
    everywhere = await request.list(MAPS, namespace="", label_selector="parity=reads")
    return {
        "get": (
            (await request.get(MAPS, "a"))["data"],
            await request.get(MAPS, "far"),
            (await request.get(MAPS, "far", namespace=other.elsewhere))["metadata"]["name"],
            (await request.get(MAPS, "a", model=V1ConfigMap)).data,
        ),
        "metadata": [
            sorted(await request.get(only_metadata, "a")),
            sorted((await request.list(only_metadata))[0]),
        ],
        "labels": [
            *[
                names(await request.list(MAPS, label_selector=s))
                for s in ("", "tier=web", "tier!=web", "tier")
            ],
            names(await request.list(MAPS, namespace=other.elsewhere)),
            sorted(
                names(
                    each for each in everywhere if each["metadata"]["namespace"].startswith(request.namespace)
                )
            ),
        ],
        "fields": [
            names(await request.list(MAPS, field_selector="metadata.name=b")),
            names(await request.list(MAPS, field_selector="metadata.name!=b")),
            names(await request.list(SECRETS, field_selector="type==example.com/special")),
        ],
        "errors": [
            await failure(request.list(MAPS, label_selector="a in b")),
            await failure(request.list(MAPS, field_selector="nothing")),
            await failure(request.list(MAPS, label_selector="a in b", watch=True)),
            await failure(request.get(MAPS, "a", namespace="")),
        ],
    }


@case([{"n": "1"}, {"n": "2"}, True, (409, "AlreadyExists"), [], NOT_FOUND, NOT_FOUND, True, {"k": "dg=="}])
async def own_writes_are_read(request, other):
    made = await request.create(config_map("new", {"n": "1"}))
    seen = [(await request.get(MAPS, "new"))["data"]]
    patched = await request.patch({"data": {"n": "2"}}, of=made)
    seen += [
        (await request.list(MAPS))[0]["data"],
        await request.patch({"data": {"n": "2"}}, of=made) == patched,
    ]
    seen.append(await failure(request.create(config_map("new"))))
    await request.delete(made)
    seen += [
        await request.list(MAPS),
        await failure(request.patch({}, of=made)),
        await failure(request.delete(made)),
    ]
    generated = await request.create(config_map(None, generateName="some-"))
    seen.append((await request.delete(generated))["details"]["name"].startswith("some-"))
    return [*seen, (await request.create(secret("s") | {"stringData": {"k": "v"}}))["data"]]


@case(
    [["mine"], "mine", None, None, None, "own", "shared", ["shared"], "LookupError", "theirs"],
    children={MAPS: [config_map("mine"), config_map("theirs", ownerReferences=controlled_by("neighbour"))]},
    cached={SECRETS: [secret("shared")]},
    objects={GADGETS: [gadget("neighbour")], MAPS: [config_map("ownerless")]},
    warnings=2,
)
async def caches_hide_other_keys_objects(request, other):
    def cached(resource, name):
        value = request.cached(resource, name)
        return value and value["metadata"]["name"]

    async def list_sharded():
        request.cached_list(MAPS)

    return [
        names(request.children(MAPS)),
        *[cached(MAPS, name) for name in ("mine", "theirs", "ownerless")],
        *[cached(GADGETS, name) for name in ("neighbour", "own")],
        cached(SECRETS, "shared"),
        names(request.cached_list(SECRETS)),
        await failure(list_sharded()),
        (await request.get(MAPS, "theirs"))["metadata"]["name"],
    ]


@case(
    [("AlreadyOwned", "neighbour"), ("AlreadyOwned", None), "no error", "no error", "no error", "ValueError"],
    children={MAPS: [config_map("mine")]},
    objects={
        MAPS: [config_map("theirs", ownerReferences=controlled_by("neighbour")), config_map("ownerless")]
    },
)
async def children_are_not_stolen(request, other):
    return [
        await failure(request.apply(config_map("theirs", {"k": "v"}))),
        await failure(request.apply(config_map("ownerless", {"k": "refused"}), adopt=False)),
        await failure(request.apply(config_map("ownerless", {"k": "adopted"}))),
        await failure(request.apply(config_map("mine", {"k": "v"}), adopt=False)),
        await failure(request.apply(config_map("new", {"k": "v"}), adopt=False)),
        await failure(request.apply(config_map("far", namespace=other.elsewhere))),
    ]


@case(
    ({"theirs": "1", "both": "1", "second": "1", "kept": "1"}, ["example.com/theirs"], None),
    objects={MAPS: [config_map("m", {"theirs": "1"}, finalizers=["example.com/theirs"])]},
)
async def an_apply_removes_what_it_no_longer_has(request, other):
    first = config_map(
        "m", {"gone": "1", "both": "1", "kept": "1"}, labels={"a": "b"}, finalizers=[FINALIZER]
    )
    await request.apply(first, owned=False, timeout=5)
    await request.apply(config_map("m", {"both": "1", "second": "1"}), owned=False, field_manager="second")
    answer = await request.apply(config_map("m", {"kept": "1"}), owned=False)
    return answer["data"], answer["metadata"]["finalizers"], answer["metadata"].get("labels")


@case([CONFLICT] * 4 + ["no error", CONFLICT, CONFLICT], objects={MAPS: [config_map("m"), config_map("n")]})
async def somebody_elses_change_conflicts(request, other):
    stale, replaced = await request.list(MAPS)
    other.store(config_map("m", {"k": "theirs"}))
    other.remove(config_map("n"))
    other.store(config_map("n"))
    return [
        await failure(request.patch({"data": {"k": "late"}}, of=stale)),
        await failure(request.patch([{"op": "add", "path": "/data/k", "value": "late"}], of=stale)),
        await failure(request.apply(stale, owned=False)),
        await failure(request.delete(stale)),
        await failure(request.patch({"data": {"more": "forced"}}, of=stale, precondition=False)),
        await failure(request.delete(replaced)),
        await failure(request.patch({"data": {"k": "late"}}, of=replaced)),
    ]


@case([CONFLICT, "no error", "no error", CONFLICT, CONFLICT])
async def helpers_retry_while_the_generation_stays(request, other):
    other.store(gadget(annotations={"by": "somebody"}))
    seen = [
        await failure(request.patch({"spec": {"size": 5}})),
        await failure(request.set_condition("Ready", True, reason="Done")),
        await failure(request.add_finalizer(FINALIZER)),
        await failure(request.patch({"spec": {"size": 5}})),
    ]
    changed = await request.get(GADGETS, "own")
    other.store(changed | {"spec": {"size": 2}})
    return [*seen, await failure(request.patch_status({"size": 1}))]


@case(
    [(1, 1, None), (1, 1, {"a": 1}), (1, 1, {"a": 2}), (1, 1, {"a": 2}), (2, 3, {"a": 2}), None, 2],
    warnings=2,
)
async def status_and_generation(request, other):
    def state(value):
        return value["metadata"]["generation"], value["spec"]["size"], value.get("status")

    return [
        state(await request.patch({"status": {"lost": True}})),
        state(await request.patch_status({"a": 1})),
        state(await request.patch({"spec": {"size": 9}, "status": {"a": 2}}, subresource="status")),
        state(await request.patch({"metadata": {"labels": {"a": "b"}}, "status": None})),
        state(await request.patch({"spec": {"size": 3}})),
        (await request.create(gadget("new", status={"lost": True}), owned=False)).get("status"),
        (await request.set_condition("Ready", False, reason="Waiting"))["status"]["conditions"][0][
            "observedGeneration"
        ],
    ]


@case(["ConfigurationError", {"a": 1}, 2], own=gadget(kind="Trinket"), resource=Resource(TRINKETS))
async def without_a_status_subresource(request, other):
    refused = await failure(request.patch_status({"a": 1}))
    answer = await request.patch({"status": {"a": 1}})
    return [refused, answer["status"], answer["metadata"]["generation"]]


@case([False, True, 2, [FINALIZER], INVALID, None])
async def deletion_waits_for_finalizers(request, other):
    await request.add_finalizer(FINALIZER)
    seen = [request.deleting]
    await request.delete()
    await request.add_finalizer("example.com/late")
    metadata = request.object["metadata"]
    seen += [request.deleting, metadata["generation"], metadata["finalizers"]]
    seen.append(await failure(request.patch({"metadata": {"finalizers": [FINALIZER, "example.com/late"]}})))
    await request.remove_finalizer(FINALIZER)
    return [*seen, await request.get(GADGETS, "own")]


@case([["foregroundDeletion"], ["orphan"]], objects={MAPS: [config_map("a"), config_map("b")]})
async def propagation_adds_a_finalizer(request, other):
    return [
        (await request.delete(value, propagation=propagation))["metadata"]["finalizers"]
        for value, propagation in zip(await request.list(MAPS), ("Foreground", "Orphan"), strict=True)
    ]


@case(
    [True, False, None],
    own=gadget(finalizers=[FINALIZER]),
    resource=Resource(GADGETS, label_selector="managed"),
    finalizer=FINALIZER,
)
async def a_finalizer_keeps_an_unselected_object_in_view(request, other):
    deleting = request.deleting
    await request.remove_finalizer(FINALIZER)
    metadata = (await request.get(GADGETS, "own"))["metadata"]
    return [deleting, "deletionTimestamp" in metadata, metadata.get("finalizers")]


@case(
    [["apiVersion", "kind", "metadata"], ["Theirs", "Ready"]],
    own=gadget(status={"conditions": [{"type": "Theirs", "status": "True"}]}),
    resource=Resource(GADGETS, metadata_only=True),
)
async def metadata_only_keeps_other_conditions(request, other):
    fields = sorted(request.object)
    answer = await request.set_condition("Ready", True, reason="Done")
    return [fields, [condition["type"] for condition in answer["status"]["conditions"]]]


@case([{"items": [0, 2, 3], "a/b": 5, "copy": 2}, INVALID, INVALID, INVALID])
async def json_patches(request, other):
    answer = await request.patch(
        [
            {"op": "test", "path": "/spec/size", "value": 1},
            {"op": "replace", "path": "/spec/size", "value": 5},
            {"op": "add", "path": "/spec/items", "value": [1, 2]},
            {"op": "add", "path": "/spec/items/-", "value": 3},
            {"op": "add", "path": "/spec/items/0", "value": 0},
            {"op": "remove", "path": "/spec/items/1"},
            {"op": "copy", "from": "/spec/items/1", "path": "/spec/copy"},
            {"op": "move", "from": "/spec/size", "path": "/spec/a~1b"},
        ]
    )
    return [
        answer["spec"],
        await failure(request.patch([{"op": "test", "path": "/spec/copy", "value": 7}])),
        await failure(request.patch([{"op": "remove", "path": "/spec/none"}])),
        await failure(request.patch([{"op": "add", "path": "/spec/none/deeper", "value": 1}])),
    ]


@case(
    [True, ("Status", "Success"), None, NOT_FOUND],
    objects={
        "v1/serviceaccounts": [make("v1", "ServiceAccount", "default", metadata={})],
        PODS: [make("v1", "Pod", "p", metadata={}, spec={"containers": [{"name": "c", "image": "none"}]})],
    },
)
async def subresources_are_created(request, other):
    token = make("authentication.k8s.io/v1", "TokenRequest", "default", metadata={}, spec={})
    eviction = make("policy/v1", "Eviction", "p", metadata={})
    issued = await request.create(token, subresource="token")
    evicted = await request.create(eviction, subresource="eviction")
    return [
        bool(issued["status"]["token"]),
        (evicted["kind"], evicted["status"]),
        await request.get(PODS, "p"),
        await failure(request.create(eviction, subresource="eviction")),
    ]


@case([None, "ValueError", None])
async def cluster_scoped_objects_get_no_namespace(request, other):
    role = make("rbac.authorization.k8s.io/v1", "ClusterRole", request.namespace, metadata={})
    made = await request.create(role, owned=False)
    found = await request.get("rbac.authorization.k8s.io/v1/clusterroles", request.namespace)
    await request.delete(found)
    return [
        made["metadata"].get("namespace"),
        await failure(request.apply(role)),
        found["metadata"].get("namespace"),
    ]


@case(
    [{"k": "v"}, {"done": True}, "RuntimeError", (GADGETS, True, True)],
    objects={MAPS: [config_map("m", {"k": "v"})]},
)
def a_plain_handler_blocks(request, other):
    request.event("Started", "on a thread")
    request.event("Odd", "something is", warning=True)
    seen = [request.get(MAPS, "m")["data"], request.patch_status({"done": True})["status"]]
    try:
        with request.outside_write():
            seen.append("no error")
    except Exception as error:
        seen.append(described(error))
    fields = request.log.extra
    return [*seen, (fields["controller"], fields["key"] == request.key, fields["token"] == request.token)]


@case(["ValueError", 1, 2, "CancelledError"], own=gadget(finalizers=[FINALIZER]), daemon=True)
async def a_daemon_follows_its_object_until_deletion(request, other):
    seen = [await failure(request.get(MAPS, "m", watch=True)), request.object["spec"]["size"]]
    other.store(gadget(size=2, finalizers=[FINALIZER]))
    while request.object["spec"]["size"] == 1:
        await request.sleep(0.01)
    seen.append((await request.patch_status({"size": request.object["spec"]["size"]}))["status"]["size"])
    other.remove(gadget())
    try:
        while True:
            await request.sleep(0.01)
    except asyncio.CancelledError:
        return [*seen, "CancelledError"]


async def watching(request):
    await request.get(MAPS, "read", watch=True)
    await request.get(MAPS, "absent", watch=True)
    await request.get(MAPS, "unwatched")
    await request.list(MAPS, label_selector="tier=web", field_selector="metadata.name!=excluded", watch=True)


WATCHED = [config_map("read"), config_map("unwatched"), config_map("listed", labels={"tier": "web"})]
CHANGES = [
    ("store", config_map("read", {"k": "v"}), True),
    ("store", config_map("unwatched", {"k": "v"}), False),
    ("store", config_map("absent"), True),
    ("store", config_map("read", namespace="elsewhere", labels={"tier": "web"}), False),
    ("store", config_map("new", labels={"tier": "db"}), False),
    ("store", config_map("new", labels={"tier": "web"}), True),
    ("store", config_map("excluded", labels={"tier": "web"}), True),
    ("store", config_map("listed"), True),
    ("store", config_map("listed", {"k": "v"}), False),
    ("remove", config_map("read"), True),
    ("remove", config_map("unwatched"), False),
]
"""Each change is followed by whether it wakes the key of `watching`."""
