"""The same requests go to our Ring and to an equivalent CRD, and the answers must agree.

docs/reference/crd-differences.md lists what is left out of the comparison.
VNODESLICE_SEEDS=N tries more sequences.
"""

import os

import pytest

from tests.integration.conformance.script import Script
from tests.integration.conformance.twin import TWIN_GROUP, Side, install_twin
from tests.support import Api, wait_for
from vnodeslice._api.kinds import GROUP

SEEDS = range(int(os.environ.get("VNODESLICE_SEEDS", "4")))
STEPS = 150


@pytest.fixture(scope="module")
def twin(sandbox):
    with Api(sandbox) as api:
        install_twin(api)
        yield
        # Its plural would make `kubectl get rings` ambiguous in later tests.
        for ring in api.read(f"/apis/{TWIN_GROUP}/v1/rings")["items"]:
            path = "/apis/{}/v1/namespaces/{namespace}/rings/{name}".format(TWIN_GROUP, **ring["metadata"])
            api.merge(path, {"metadata": {"finalizers": None}})
        assert api.delete(f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/rings.{TWIN_GROUP}").ok
        wait_for(lambda: TWIN_GROUP not in api.get("/apis").text, "the CRD to go", timeout=120)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_ring_answers_as_a_crd_does(api, namespace, twin, seed):
    ours, theirs = sides = [Side(api, group, namespace) for group in (GROUP, TWIN_GROUP)]
    codes = set()
    for index, step in enumerate(Script(seed).steps(STEPS)):
        expected = theirs.send(step)
        assert ours.send(step) == expected, f"step {index}: {step}"
        codes.add(expected[0]["code"])
    assert codes >= {200, 201, 400, 409, 422}

    for side in sides:
        side.create(f"{side.path}/last", {"x": "1"})
    for selector in ("", "x=1"):
        expected = theirs.history("last", labelSelector=selector)
        assert ours.history("last", labelSelector=selector) == expected
        assert expected or selector
