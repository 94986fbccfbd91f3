import pytest

from tests.integration.conformance.rings import Rings


@pytest.fixture
def rings(api, namespace):
    return Rings(api, namespace)
