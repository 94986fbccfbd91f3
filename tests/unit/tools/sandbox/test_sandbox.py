"""Tests the checks that `Sandbox.up` makes before it needs any binary."""

import pytest

from vnodeslice_tools.sandbox import Sandbox, SandboxError


def test_a_folder_with_other_files_is_not_cleared(tmp_path):
    (tmp_path / "data").write_text("mine")
    with pytest.raises(SandboxError, match="is not a sandbox, but contains data"):
        Sandbox.up(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replicas": -1}, "replicas must be"),
        ({"etcd_members": 0}, "etcd members must be"),
        ({"kubernetes_version": "../latest"}, "not a Kubernetes version"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(SandboxError, match=message):
        Sandbox.up(tmp_path, **options)
