"""A CRD that is equivalent to Ring, and a client that makes the responses of the two comparable."""

import json
import re
import secrets
from collections import defaultdict

import yaml

from tests.integration.conformance.rings import HANDOVER
from tests.support import API, wait_for
from vnodeslice_server.machinery.patches import merge_patch

CRD_GROUP = "crd.example.com"

_UID = re.compile("[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def install_crd(api):
    """The CRD's spec is the one that our server publishes, with rules for what is immutable."""
    path = f"/openapi/v3{API}"
    wait_for(lambda: api.get(path).ok, "kube-apiserver to serve our OpenAPI")
    spec = api.read(path)["components"]["schemas"]["io.k8s.loadbalance.v1.RingSpec"]
    for name in ("slices", "shardBy"):
        spec["properties"][name]["x-kubernetes-validations"] = [{"rule": "self == oldSelf"}]
    status = {"type": "object", "properties": {"members": {"type": "integer"}}}
    schema = {"type": "object", "properties": {"spec": {**spec, "default": {}}, "status": status}}
    version = {"name": "v1", "served": True, "storage": True, "subresources": {"status": {}}}
    definition = {
        "metadata": {"name": f"rings.{CRD_GROUP}"},
        "spec": {
            "group": CRD_GROUP,
            "scope": "Namespaced",
            "names": {"kind": "Ring", "plural": "rings"},
            "versions": [{**version, "schema": {"openAPIV3Schema": schema}}],
        },
    }
    api.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
    wait_for(lambda: api.get(f"/apis/{CRD_GROUP}/v1/rings").ok, "the CRD to be served")


class ComparedApi:
    """Sends steps to one group's rings, and keeps only the parts of a response that must agree."""

    def __init__(self, api, group, namespace):
        self.api = api
        self.group = group
        self.path = f"/apis/{group}/v1/namespaces/{namespace}/rings"
        elsewhere = api.create("/api/v1/namespaces", {"metadata": {"generateName": "clock-"}})["metadata"][
            "name"
        ]
        self._clock = f"/apis/{group}/v1/namespaces/{elsewhere}/rings/clock"
        self.create(self._clock, {})
        self.first_version = self.earlier_version = self._version()

    def create(self, path, labels):
        collection, _, name = path.rpartition("/")
        content = {"metadata": {"name": name, "labels": labels}, "spec": {"slices": 1}}
        self.api.create(collection, {"apiVersion": f"{self.group}/v1", "kind": "Ring", **content})

    def _version(self):
        """Return the resourceVersion of a new write. On etcd 3.4, a CRD's cache may never reach a list's."""
        tick = {"metadata": {"labels": {"tick": secrets.token_hex(8)}}}
        return self.api.merge(self._clock, tick)["metadata"]["resourceVersion"]

    def _current(self, name):
        reply = self.api.get(f"{self.path}/{name}")
        missing = {"apiVersion": "$API", "kind": "Ring", "metadata": {"name": name, "resourceVersion": "1"}}
        return reply.json() if reply.ok else missing

    def send(self, step):
        """Send the step's request, and return the normalized response for each page."""
        for _ in range(20):
            text = repr(step)
            current = (
                self._current(step.name) if step.edit is not None or re.search(r"\$(RV|UID)", text) else None
            )
            reply = self._request(step, current)
            # Our server may write a Ring's status at any time, so retry on a conflict as any client would.
            if not (current and reply.status_code == 409 and self._current(step.name) != current):
                break
        pages = [reply]
        while token := reply.ok and step.method == "GET" and decoded(reply)["metadata"].get("continue"):
            params = {
                key: value for key, value in step.params.items() if not key.startswith("resourceVersion")
            }
            reply = self.api.get(self.path, params={**params, "continue": token}, headers=step.headers)
            pages.append(reply)
        if reply.ok and step.method != "GET" and (step.method == "DELETE" or HANDOVER in reply.text):
            wait_for(lambda: HANDOVER not in self.api.get(self.path).text, "the handover", interval=0.01)
        if reply.ok and step.method == "DELETE":
            self._collect_garbage()
        return [self._normalize_response(step, page) for page in pages]

    def _collect_garbage(self):
        """Remove the orphan and foregroundDeletion finalizers, as kube-controller-manager would."""
        for ring in self.api.read(self.path)["items"]:
            finalizers = ring["metadata"].get("finalizers", [])
            if (rest := [name for name in finalizers if "/" in name]) != finalizers:
                self.api.merge(f"{self.path}/{ring['metadata']['name']}", {"metadata": {"finalizers": rest}})

    def _request(self, step, current):
        metadata = current["metadata"] if current else {}
        values = {
            "$API": f"{self.group}/v1",
            "$RV": metadata.get("resourceVersion"),
            "$UID": metadata.get("uid"),
        }
        values["$THEN"] = self.earlier_version
        if "$NOW" in step.params.values():
            values["$NOW"] = self.earlier_version = self._version()
        body = step.body if step.edit is None else json.dumps(merge_patch(current, step.edit))
        if body is not None:
            body = re.sub(r"'(\$\w+)'|(?<!\")(\$RV)", r'"\1\2"', body)
            body = re.sub(r"\$[A-Z]+", lambda found: values[found[0]] or "none", body).encode()
        params = {
            key: values.get(value, value) or "none" if "$" in str(value) else value
            for key, value in step.params.items()
        }
        path = f"{self.path}/{step.name}" if step.name else self.path
        return self.api.request(step.method, path, params=params, headers=step.headers, data=body)

    def _normalize_response(self, step, reply):
        body = self.normalize(decoded(reply))
        if (
            step.method == "DELETE"
            and reply.ok
            and (body.get("status") == "Success" or awaits_only_handover(body))
        ):
            body = "deleted"
        if reply.status_code == 201 and "dryRun" in step.params:
            body["metadata"].pop("resourceVersion", None)  # A CRD echoes one that was sent.
        warnings = sorted(re.findall(r'299 - "(?:[^"\\]|\\.)*"', reply.headers.get("Warning", "")))
        return {"code": reply.status_code, "warnings": warnings, "body": body}

    def normalize(self, body):
        """Remove what the servers are free to choose: uids, times, versions, columns and most wording."""
        body = json.loads(_UID.sub("UID", json.dumps(body).replace(self.group, "GROUP")))
        if body["kind"] == "Status":
            return _normalize_status(body)
        if body["kind"] == "Table":
            rows = [
                (row["cells"][0], row.get("object") and _normalize_object(row["object"]))
                for row in body["rows"] or []
            ]
            return {"kind": "Table", "metadata": _normalize_list_metadata(body), "rows": rows}
        if "items" in body:
            items = [_normalize_object(item) for item in body["items"] or []]
            return {**body, "metadata": _normalize_list_metadata(body), "items": items}
        return _normalize_object(body)

    def history(self, last_name, **params):
        """Return each object's watch events, from the start until the named object is created.

        Our server's own writes are left out: status updates, and changes to the handover finalizer.
        """
        events, seen = defaultdict(list), {}
        with self.api.watch(self.path, resourceVersion=self.first_version, **params) as stream:
            for event in stream:
                ring = event["object"]
                name, normalized = ring["metadata"]["name"], self.normalize(ring)
                if name == last_name:
                    return events
                servers_part = (ring.get("status"), HANDOVER in ring["metadata"].get("finalizers", []))
                before, servers_part_before = seen.get(name, (None, None))
                seen[name] = normalized, servers_part
                # A CRD sometimes stores a change of timestamps alone. Our server must not.
                excused = servers_part != servers_part_before or self.group == CRD_GROUP
                if event["type"] == "DELETED":
                    events[name].append("DELETED")
                elif event["type"] == "ADDED" or not (
                    awaits_only_handover(normalized) or (normalized == before and excused)
                ):
                    events[name].append((event["type"], normalized))
        raise AssertionError("the watch ended early")


def decoded(reply):
    return yaml.safe_load(reply.text) if "yaml" in reply.headers["Content-Type"] else reply.json()


def awaits_only_handover(normalized):
    """Whether only our server's finalizer keeps the object."""
    metadata = normalized.get("metadata", {})
    return "deletionTimestamp" in metadata and "finalizers" not in metadata


def _normalize_object(body):
    metadata = dict(body["metadata"])
    for key in ("resourceVersion", "creationTimestamp", "deletionTimestamp"):
        if key in metadata:
            metadata[key] = "set"
    if finalizers := [name for name in metadata.pop("finalizers", []) if name != "GROUP/handover"]:
        metadata["finalizers"] = finalizers
    if "managedFields" in metadata:
        entries = [_normalize_entry(entry) for entry in metadata["managedFields"]]
        metadata["managedFields"] = sorted(entries, key=lambda entry: (entry["manager"], entry["operation"]))
    return {**{key: value for key, value in body.items() if key != "status"}, "metadata": metadata}


def _normalize_entry(entry):
    """A CRD lets managers own the deletion fields, and timestamps an apply whose only change is undone."""
    fields = dict(entry["fieldsV1"])
    owned = fields.pop("f:metadata", {})
    fields["f:metadata"] = {step: owned[step] for step in owned if not step.startswith("f:deletion")}
    return {**entry, "fieldsV1": fields, "time": "time" in entry or entry["operation"] == "Apply"}


def _normalize_list_metadata(body):
    return {
        key: value if key == "remainingItemCount" else "set"
        for key, value in body["metadata"].items()
        if value
    }


def _normalize_status(body):
    details = body.get("details", {})
    # The CRD adds a cause without a field when it skips its rules.
    causes = {(cause.get("field"), cause.get("reason")) for cause in details.get("causes", [])}
    normalized = {key: body.get(key) for key in ("status", "code", "reason")}
    causes = {cause for cause in causes if cause[0] != "<nil>"}
    # Our server reports other errors only if there is no schema error. A CRD reports both at once.
    schema_causes = {
        cause for cause in causes if re.fullmatch(r"spec\.(?!slices|shardBy)\w+", cause[0] or "")
    }
    normalized["causes"] = sorted(schema_causes or causes)
    if body.get("code") in (404, 409):
        normalized["details"] = {key: details.get(key) for key in ("name", "group", "kind")}
        message = re.sub(r"StorageError: .*AdditionalErrorMsg: |\b\d+\b", "", body["message"])
        normalized["message"] = sorted(message.replace(": conf", "\nconf").split("\n"))
    return normalized
