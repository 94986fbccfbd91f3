import copy
import pickle
import re
from datetime import UTC, datetime

import pytest
from kubernetes import client

from vnodeslice._informer.models import to_model
from vnodeslice._informer.plain import MICRO_TIME_FIELDS, to_plain

SAMPLES = {"str": "YQ==", "bytes": "YQ==", "int": 0, "float": 1.5, "bool": False, "object": {"a": None}}


def sample(type_name, field="", depth=3):
    """Return JSON with every field of a type, which is written as in a model's `openapi_types`."""
    if inner := re.fullmatch(r"List\[(.*)]", type_name):
        return [sample(inner[1], field, depth)]
    if inner := re.fullmatch(r"Dict\[str, (.*)]", type_name):
        return {"some_key": sample(inner[1], field, depth)}
    if type_name == "datetime":
        return "2030-01-02T12:00:00.000000Z" if field in MICRO_TIME_FIELDS else "2030-01-02T12:00:00Z"
    if type_name in SAMPLES:
        return SAMPLES[type_name]
    model = getattr(client, type_name)
    fields = {model.attribute_map[name]: kind for name, kind in model.openapi_types.items() if depth}
    known = {name: sample(kind, name, depth - 1) for name, kind in fields.items() if name != "kind"}
    return known | {"addedLater": [{"a": 1}]}


def test_every_model_is_written_back_as_it_was_read():
    names = [name for name in dir(client.models) if hasattr(getattr(client.models, name), "openapi_types")]
    assert len(names) > 500
    for name in names:
        model, full = getattr(client, name), sample(name)
        read = to_model(full, model)
        assert to_plain(read) == full, name
        for attribute, kind in model.openapi_types.items():
            if kind == "datetime" or kind in names:
                assert type(getattr(read, attribute)).__name__ == kind, (name, attribute)
        assert to_plain(to_model(dict.fromkeys(model.attribute_map.values()), model)) == {}, name


def pod():
    container = {"name": "a", "args": ["x"], "imagePullPolicy": "Sometimes", "addedLater": {"a": 1}}
    return {"kind": "Pod", "spec": {"containers": [container]}}


@pytest.mark.parametrize(
    "copied", [copy.copy, copy.deepcopy, lambda m: m.model_copy(), lambda m: pickle.loads(pickle.dumps(m))]
)
def test_unknown_fields_outlast_copies_and_changes(copied):
    source = pod()
    container = copied(to_model(source, client.V1Pod).spec.containers[0])
    container.name = "b"
    container.args.append("y")
    (written,) = to_plain(client.V1PodSpec(containers=[container]))["containers"]
    assert written == {**pod()["spec"]["containers"][0], "name": "b", "args": ["x", "y"]}
    assert source == pod()


def test_a_model_equals_the_one_that_its_own_class_reads():
    value = pod() | {"metadata": {"creationTimestamp": "2030-01-02T12:00:00Z"}}
    assert to_model(value, client.V1Pod) == client.V1Pod.from_dict(value)


def test_a_time_that_python_cannot_hold_stays_a_string():
    taint = {"key": "a", "timeAdded": "0000-01-01T00:00:00Z"}
    assert to_plain(to_model(taint, client.V1Taint)) == taint


def test_a_time_in_a_model_needs_a_zone():
    with pytest.raises(ValueError, match=r"V1LeaseSpec\.renew_time needs a time zone"):
        to_plain(client.V1LeaseSpec(renew_time=datetime.now(UTC).replace(tzinfo=None)))


def test_the_model_of_another_kind_must_fit():
    with pytest.raises(ValueError, match="selector"):
        to_model(pod(), client.V1Deployment)


def test_another_class_keeps_its_own_conversions():
    class Named(client.V1ObjectMeta):
        @classmethod
        def from_dict(cls, value):
            return cls(name=value["metadata"]["name"])

        def to_dict(self):
            return {"named": self.name}

    assert to_plain(to_model({"metadata": {"name": "a"}}, Named)) == {"named": "a"}
