"""Fixtures for the source of each release and the current source."""

import pytest

from tests.compatibility.releases import RELEASES, REPOSITORY, SourceTree, extract


@pytest.fixture(scope="session", params=RELEASES, ids=lambda release: release.version)
def released(request, tmp_path_factory):
    return extract(request.param, tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="session")
def current(tmp_path_factory):
    return SourceTree(REPOSITORY, tmp_path_factory.mktemp("current") / "scratch")
