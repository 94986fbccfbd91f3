import pytest

from tests.conformance.rings import Rings


@pytest.fixture
def rings(api, namespace):
    return Rings(api, namespace)
