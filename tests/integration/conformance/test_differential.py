"""The same requests go to our Ring and to an equivalent CRD, and the answers must agree.

docs/reference/crd-differences.md lists what is left out of the comparison.
VNODESLICE_SEEDS=N tries more sequences.
"""

import os

import pytest

from tests.integration.conformance.reference_crd import CRD_GROUP, ComparedApi, install_crd
from tests.integration.conformance.request_generator import RequestGenerator
from tests.support import Api, wait_for
from vnodeslice._api.kinds import GROUP

SEEDS = range(int(os.environ.get("VNODESLICE_SEEDS", "4")))
STEPS = 150


@pytest.fixture(scope="module")
def crd(sandbox):
    with Api(sandbox) as api:
        install_crd(api)
        yield
        # Its plural would make `kubectl get rings` ambiguous in later tests.
        for ring in api.read(f"/apis/{CRD_GROUP}/v1/rings")["items"]:
            path = "/apis/{}/v1/namespaces/{namespace}/rings/{name}".format(CRD_GROUP, **ring["metadata"])
            api.merge(path, {"metadata": {"finalizers": None}})
        assert api.delete(f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/rings.{CRD_GROUP}").ok
        wait_for(lambda: CRD_GROUP not in api.get("/apis").text, "the CRD to be deleted", timeout=120)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_ring_answers_as_a_crd_does(api, namespace, crd, seed):
    ours, theirs = sides = [ComparedApi(api, group, namespace) for group in (GROUP, CRD_GROUP)]
    codes = set()
    for index, step in enumerate(RequestGenerator(seed).steps(STEPS)):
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
