"""Generates a seeded sequence of requests for any resource that has the schema of a Ring.

`$API`, `$RV`, `$UID`, `$NOW` and `$THEN` stand for what differs between two servers: the API version, the
named object's resourceVersion and uid, and the collection's present version and an earlier one.
"""

import json
import random
from dataclasses import dataclass, field

import yaml

from tests.integration.conformance.rings import APPLY, JSON_PATCH, MERGE_PATCH

NAMES = ["a", "a-b", "ab", "b"]
FINALIZERS = ["example.com/a", "example.com/b", "example.com/c"]
SELECTORS = ["x", "!x", "x=1", "x!=1", "x in (1,2),y", "y notin (2)", "x>1", "x=", "x in (", "x=$"]


@dataclass
class Step:
    method: str
    name: str = ""
    params: dict = field(default_factory=dict)
    headers: dict = field(default_factory=dict)
    body: str | None = None
    # If this is set, the body is the current object with this merge patch applied.
    edit: dict | None = None


def transformed(kind):
    return {"Accept": f"application/json;as={kind};g=meta.k8s.io;v=v1"}


class RequestGenerator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice

    def steps(self, count):
        weights = {
            self.create: 4,
            self.update: 4,
            self.merge_patch: 4,
            self.json_patch: 3,
            self.apply: 7,
            self.delete: 2,
            self.delete_collection: 0.4,
            self.get: 1,
            self.list: 4,
        }
        return [make() for make in self.random.choices(list(weights), list(weights.values()), k=count)]

    def chance(self, probability):
        return self.random.random() < probability

    def some(self, choices, probability=0.4):
        return {key: self.pick(values) for key, values in choices.items() if self.chance(probability)}

    def subset(self, items):
        return self.random.sample(items, self.random.randint(1, len(items)))

    def owners(self):
        owner = {"apiVersion": "v1", "kind": "ConfigMap"}
        return [{**owner, "name": self.pick("pq"), "uid": uid} for uid in self.subset(["u1", "u2", "u3"])]

    def content(self, *, nulls=False):
        """Generate valid metadata and a valid spec."""
        null = [None] * nulls
        metadata = {
            "labels": [self.some({"x": ["1", "2", "", *null], "y": ["1", "2", *null]}, 0.7), *null],
            "annotations": [{"note": self.pick(["a", "<é>\n", *null])}],
            "finalizers": [self.subset(FINALIZERS), *null, *null],
            "ownerReferences": [self.owners(), *null],
        }
        spec = {
            "paused": [True, False, *null],
            "leaseDurationSeconds": [2, 10, *null],
            "maxSlicesPerMember": [1, 2, *null],
        }
        chosen = self.some(metadata, 0.3) | self.some({"labels": metadata["labels"]})
        return {
            "metadata": {key: value for key, value in chosen.items() if value != {}},
            "spec": self.some(spec),
        }

    def maybe_corrupt(self, document, *, applied=False):
        """Sometimes add one invalid or unusual field to the document."""
        faults = [
            ("spec", "leaseDurationSeconds", 1),
            ("spec", "maxSlicesPerMember", 65_537),
            ("spec", "balanceBy", "Luck"),
            ("spec", "shardBy", "UID"),
            ("metadata", "labels", {"bad key": "1"}),
            ("metadata", "annotations", {"a/b/c": ""}),
            ("metadata", "finalizers", ["orphan", "foregroundDeletion"]),
        ]
        # An apply never gets these, since a CRD answers them with a 500, a conflict or a needless write.
        if not applied:
            faults += [
                ("metadata", "namespace", "elsewhere"),
                ("metadata", "generation", 77),
                ("metadata", "creationTimestamp", "2001-01-01T00:00:00Z"),
                ("status", "members", 5),
                ("metadata", "labels", {"x": None}),
                ("spec", "paused", "yes"),
                ("spec", "unknown", 1),
                ("spec", "unknown", 1),
                ("metadata", "unknown", 1),
                ("metadata", "managedFields", [{}]),
            ]
        if self.chance(0.22):
            part, key, value = self.pick(faults)
            document.setdefault(part, {})[key] = value
        return document

    def whole(self, name):
        content = self.content()
        content["metadata"]["name"] = name
        content["spec"]["slices"] = 1
        return {"apiVersion": "$API", "kind": "Ring", **content}

    def write_options(self):
        options = {"fieldManager": self.pick(["ann", "bob", "kubectl"])}
        options |= self.some({"fieldValidation": ["Strict", "Strict", "Warn", "Ignore"]})
        options |= self.some({"dryRun": ["All"]}, 0.1)
        if self.chance(0.04):
            options |= self.pick(
                [{"dryRun": "Some"}, {"fieldValidation": "Lax"}, {"fieldManager": "m" * 129}]
            )
        return options

    def preconditions(self):
        return self.pick(
            [{"resourceVersion": "$RV"}, {"resourceVersion": "1"}, {"uid": "$UID"}, {"uid": "other"}]
        )

    def create(self):
        name = self.pick([self.pick(NAMES), f"c{self.random.randrange(100)}"])
        document = self.whole(name)
        if self.chance(0.1):
            document |= self.pick([{"apiVersion": "v1"}, {"metadata": {}}, {"metadata": {"name": "Bad_"}}])
        else:
            self.maybe_corrupt(document)
        if self.chance(0.3):
            text, media_type = yaml.safe_dump(document), "application/yaml"
        else:
            text, media_type = json.dumps(document), "application/json"
            if self.chance(0.1):
                text = text.replace('"slices": 1', '"slices": 2, "slices": 1')
        return Step("POST", "", self.write_options(), {"Content-Type": media_type}, text)

    def update(self):
        edit = self.pick([self.maybe_corrupt(self.content(nulls=True))] * 5 + [{}])
        if edit and self.chance(0.2):
            odd = [self.preconditions(), {"resourceVersion": None}, {"uid": None}, {"managedFields": None}]
            edit = {"metadata": self.pick([*odd, {"name": "other"}]), "spec": {"paused": True}}
        headers = {"Content-Type": "application/json"}
        return Step("PUT", self.pick(NAMES), self.write_options(), headers, edit=edit)

    def patch(self, media_type, body, name=None, **params):
        options = self.write_options() | params
        return Step("PATCH", name or self.pick(NAMES), options, {"Content-Type": media_type}, body)

    def merge_patch(self):
        patch = self.content(nulls=True)
        if self.chance(0.15):
            patch["metadata"] |= self.preconditions()
        else:
            self.maybe_corrupt(patch)
        return self.patch(MERGE_PATCH, json.dumps(patch), **self.some({"force": ["true"]}, 0.03))

    def json_patch(self):
        operations = [
            {"op": "add", "path": "/metadata/labels", "value": {"x": "1"}},
            {"op": "add", "path": "/metadata/labels/y", "value": "2"},
            {
                "op": "add",
                "path": "/metadata/finalizers/-",
                "value": f"example.com/{self.random.getrandbits(32)}",
            },
            {"op": "add", "path": "/spec/unknown", "value": 1},
            {"op": "remove", "path": "/metadata/finalizers"},
            {"op": "remove", "path": "/metadata/finalizers/0"},
            {"op": "remove", "path": "/spec/paused"},
            {"op": "replace", "path": "/spec/maxSlicesPerMember", "value": 3},
            {"op": "replace", "path": "/spec/slices", "value": 2},
            {"op": "copy", "from": "/spec/leaseDurationSeconds", "path": "/spec/settleSeconds"},
            {"op": "move", "from": "/metadata/labels/x", "path": "/metadata/labels/y"},
            {"op": "test", "path": "/spec/paused", "value": False},
            {"op": "test", "path": "/spec/maxSlicesPerMember", "value": None},
        ]
        return self.patch(JSON_PATCH, json.dumps(self.random.sample(operations, self.pick([0, 1, 1, 1, 2]))))

    def apply(self):
        name = self.pick(NAMES)
        config = self.whole(name)
        if self.chance(0.08):
            config["metadata"] |= self.pick([self.preconditions(), {"managedFields": [{"manager": "m"}]}])
        else:
            self.maybe_corrupt(config, applied=True)
        params = self.some({"force": ["true"]}, 0.3) | self.some({"fieldManager": [""]}, 0.02)
        return self.patch(APPLY, self.pick([json.dumps, yaml.safe_dump])(config), name, **params)

    def delete(self):
        policies = ["Background", "Background", "Foreground", "Orphan", "Sideways"]
        options = self.some(
            {"propagationPolicy": policies, "dryRun": ["All"], "orphanDependents": [True]}, 0.2
        )
        if self.chance(0.5):
            return Step(
                "DELETE", self.pick(NAMES), options | (self.preconditions() if self.chance(0.3) else {})
            )
        options |= {"dryRun": ["All"]} if "dryRun" in options else {}
        options |= self.some({"preconditions": [self.preconditions()]})
        return Step("DELETE", self.pick(NAMES), {}, {"Content-Type": "application/json"}, json.dumps(options))

    def delete_collection(self):
        return Step(
            "DELETE", "", self.some({"labelSelector": SELECTORS}, 0.8) | self.some({"dryRun": ["All"]})
        )

    def representation(self, *kinds):
        if self.chance(0.6):
            return {}
        return self.pick([*map(transformed, kinds), {"Accept": "application/yaml"}])

    def get(self):
        params = self.some({"resourceVersion": ["$NOW"]})
        headers = self.representation("Table", "PartialObjectMetadata")
        return Step("GET", self.pick(NAMES), params, headers)

    def list(self):
        fields = ["metadata.name=a", "metadata.name!=ab", "metadata.namespace!=x", "spec.paused=true", "a"]
        params = self.some({"labelSelector": SELECTORS, "fieldSelector": fields, "limit": [1, 2, 3]}, 0.35)
        versions = [
            {"resourceVersion": "$NOW"},
            {"resourceVersion": "$NOW", "resourceVersionMatch": "NotOlderThan"},
            {"resourceVersion": "$THEN", "resourceVersionMatch": "Exact"},
            {"resourceVersion": "$THEN", "limit": 2},
        ]
        refused = [
            {"resourceVersion": "0", "resourceVersionMatch": "Exact"},
            {"resourceVersionMatch": "NotOlderThan"},
            {"resourceVersion": "$NOW", "resourceVersionMatch": "Roughly"},
            {"sendInitialEvents": "true"},
            {"continue": "mangled"},
            {"limit": "many"},
        ]
        if self.chance(0.15):
            return Step("GET", "", self.pick(refused))
        if self.chance(0.05):
            return Step(
                "GET", "", {}, self.pick([{"Accept": "text/html"}, transformed("PartialObjectMetadata")])
            )
        params |= self.pick(versions) if self.chance(0.5) else {}
        if params.get("fieldSelector") == "metadata.name=a" and "resourceVersionMatch" not in params:
            # With a single name, a CRD does not take a limit to mean an exact version.
            params.pop("limit", None)
        headers = self.representation("Table", "Table", "PartialObjectMetadataList")
        return Step("GET", "", params | self.some({"includeObject": ["Object", "None"]}), headers)
