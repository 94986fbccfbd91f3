"""CPU for one watch event of a 3 KB Pod: our informer against `kubernetes.watch` with models.

Another process replays the same stream over HTTP to each, so only the reader's CPU is counted.
"""

import asyncio
import json
import multiprocessing
import statistics
import tempfile
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from kubernetes import client, watch

from vnodeslice._api.ranges import EVERYTHING, Range
from vnodeslice._informer.codec import Placement
from vnodeslice._informer.collection_reader import ListTarget
from vnodeslice._informer.reflector import Reflector
from vnodeslice._informer.resource import Resource
from vnodeslice._informer.shared import SharedInformer
from vnodeslice._informer.store import InformerStore
from vnodeslice._kube.connection import Connection
from vnodeslice._kube.credentials import Credentials

EVENTS = 5000
ROUNDS = 5


def event(index: int) -> bytes:
    when = "2026-01-01T00:00:00Z"
    variables = [f"SETTING_{number}" for number in range(9)]
    amounts = {"cpu": "100m", "memory": "128Mi"}
    probe = {"httpGet": {"path": "/healthz", "port": 8080, "scheme": "HTTP"}, "periodSeconds": 10}
    container = {
        "name": "web",
        "image": "registry.example/web:1.2.3",
        "env": [{"name": name, "value": "some value"} for name in variables],
        "ports": [{"containerPort": 8080, "protocol": "TCP"}],
        "resources": {"requests": amounts, "limits": amounts},
        "livenessProbe": probe,
        "readinessProbe": probe,
        "volumeMounts": [{"name": "settings", "mountPath": "/etc/web", "readOnly": True}],
    }
    fields = {f"f:{name}": {} for name in container}
    fields["f:env"] = {f'k:{{"name":"{name}"}}': {".": {}, "f:name": {}, "f:value": {}} for name in variables}
    managed = {"manager": "kube-controller-manager", "operation": "Update", "apiVersion": "v1", "time": when}
    uid = f"3f2504e0-4f89-41d3-9a0c-{index % 1000:012d}"
    conditions = ("Initialized", "Ready", "ContainersReady", "PodScheduled")
    running = {"name": "web", "image": container["image"], "imageID": "sha256:" + "0" * 64, "ready": True}
    pod = {
        "kind": "Pod",
        "apiVersion": "v1",
        "metadata": {
            "name": f"web-{index % 1000}",
            "namespace": "default",
            "uid": uid,
            "resourceVersion": str(index + 2),
            "creationTimestamp": when,
            "labels": {"app": "web", "pod-template-hash": "5d9c7b6f4"},
            "ownerReferences": [
                {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": uid, "controller": True}
            ],
            "managedFields": [{**managed, "fieldsType": "FieldsV1", "fieldsV1": {"f:spec": fields}}],
        },
        "spec": {
            "containers": [container],
            "volumes": [{"name": "settings", "configMap": {"name": "web", "defaultMode": 420}}],
            "nodeName": "node-1",
            "restartPolicy": "Always",
            "serviceAccountName": "default",
            "tolerations": [
                {"key": f"node.kubernetes.io/{taint}", "operator": "Exists", "effect": "NoExecute"}
                for taint in ("not-ready", "unreachable")
            ],
        },
        "status": {
            "phase": "Running",
            "conditions": [
                {"type": name, "status": "True", "lastTransitionTime": when} for name in conditions
            ],
            "containerStatuses": [{**running, "restartCount": 0, "state": {"running": {"startedAt": when}}}],
        },
    }
    return json.dumps({"type": "MODIFIED", "object": pod}, separators=(",", ":")).encode() + b"\n"


class Replay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    chunks = b"".join(b"%x\r\n%s\r\n" % (len(line), line) for line in map(event, range(EVENTS)))

    def do_GET(self) -> None:
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        if parse_qs(urlsplit(self.path).query)["resourceVersion"] == ["1"]:
            self.wfile.write(self.chunks)
        self.rfile.read()  # This blocks until the client closes the connection.

    def log_message(self, format: str, *args: object) -> None:
        pass


def stock(server: str) -> float:
    api = client.CoreV1Api(client.ApiClient(client.Configuration(host=server)))
    began = time.process_time()
    for count, seen in enumerate(
        watch.Watch().stream(api.list_pod_for_all_namespaces, resource_version="1"), 1
    ):
        if count == EVENTS:
            assert isinstance(seen["object"], client.V1Pod)
            break
    return (time.process_time() - began) / EVENTS


async def ours(credentials: Credentials, *, owned: bool) -> float:
    """An event for an owned object is cached, and then fully decoded as it would be for a handler."""
    span, store, decoded = EVERYTHING if owned else Range(0, 1), InformerStore(), []
    informer = SharedInformer(Resource("v1/pods"), "", True, "")
    store.keep(span, 0)
    store.require_fresh(span, 0)
    store.finish_list(store.begin_list(10), 1)
    store.open(span)
    store.cache.subscribe(lambda change: decoded.append(len(informer.decode(change.new))))
    async with Connection(credentials) as connection:
        reflector = Reflector(
            connection, ListTarget("v1/pods", "/api/v1/pods"), store, lambda: Placement("Name"), int
        )
        began = time.process_time()
        reflector.sync(10)
        while store.position != EVENTS + 1:
            await asyncio.sleep(0.02)
        spent = time.process_time() - began
        await reflector.close()
    assert len(decoded) == (EVENTS if owned else 0)
    return spent / EVENTS


def main() -> None:
    with ThreadingHTTPServer(("127.0.0.1", 0), Replay) as listener, tempfile.TemporaryDirectory() as folder:
        server = f"http://127.0.0.1:{listener.server_port}"
        replay = multiprocessing.get_context("fork").Process(target=listener.serve_forever, daemon=True)
        replay.start()
        config = {
            "current-context": "replay",
            "contexts": [{"name": "replay", "context": {"cluster": "replay"}}],
            "clusters": [{"name": "replay", "cluster": {"server": server}}],
        }
        Path(folder, "config").write_text(json.dumps(config))
        credentials = Credentials.load(Path(folder, "config"))
        rounds = [
            (
                stock(server),
                asyncio.run(ours(credentials, owned=False)),
                asyncio.run(ours(credentials, owned=True)),
            )
            for _ in range(ROUNDS)
        ]
        replay.kill()
    peer, foreign, owned = (statistics.median(times) * 1e6 for times in zip(*rounds, strict=True))
    print(f"CPU for an event of {len(event(0))} bytes, median of {ROUNDS} rounds of {EVENTS}")
    print(f"  kubernetes.watch  {peer:6.1f} µs")
    print(f"  foreign           {foreign:6.1f} µs  {peer / foreign:.1f} times less")
    print(f"  owned             {owned:6.1f} µs  {peer / owned:.1f} times less")


if __name__ == "__main__":
    main()
