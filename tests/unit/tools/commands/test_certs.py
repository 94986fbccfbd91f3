"""Tests `vnodeslice certs` on a folder of certificates."""

import json
import stat
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from tests.support.commands import call, run
from vnodeslice_certs import CertificateError, PairFiles, issue, new_authority
from vnodeslice_tools.errors import ToolError


def inspect(*paths):
    return json.loads(call("certs", "inspect", *paths, "-o", "json"))["certificates"]


@pytest.fixture
def folder(tmp_path):
    call("certs", "issue", "--dir", tmp_path / "pki", "-n", "platform", "--host", "direct.example")
    return tmp_path / "pki"


def test_issue_names_the_service_keeps_keys_private_and_overwrites_nothing(folder):
    (serving,) = inspect(folder / "serving.crt")
    assert {"vnodeslice.platform.svc", "direct.example"} <= set(serving["hosts"])
    assert [stat.S_IMODE(path.stat().st_mode) for path in folder.glob("*.key")] == [0o600] * 5
    before = inspect(folder)
    with pytest.raises(ToolError, match="exists"):
        call("certs", "issue", "--dir", folder)
    assert inspect(folder) == before


def test_a_bad_host_leaves_no_file(tmp_path):
    with pytest.raises(CertificateError, match="neither a DNS name"):
        call("certs", "issue", "--dir", tmp_path, "--host", "a b")
    assert not list(tmp_path.iterdir())


def test_rotate_renews_only_the_leaves_of_one_ca_and_keeps_their_names(folder):
    before = inspect(folder)
    call("certs", "rotate", "serving", "--dir", folder)
    changed = [(old, new) for old, new in zip(before, inspect(folder), strict=True) if old != new]
    ((old, new),) = changed
    assert (new["source"], new["hosts"], new["issuer"]) == (
        str(folder / "serving.crt"),
        old["hosts"],
        old["issuer"],
    )


def test_a_ca_is_replaced_in_three_steps_with_a_wait_between_them(folder):
    (old,) = inspect(folder / "etcd-ca.crt")
    step = ["certs", "rotate", "etcd", "--ca", "--dir", folder, "-o", "json"]
    assert json.loads(call(*step)) == {"done": "trust", "next": "switch"}
    for expected in ({"done": "switch", "next": "retire"}, {"done": "retire", "next": None}):
        with pytest.raises(ToolError, match=r"try again in \d+ s"):
            call(*step)
        assert json.loads(call(*step, "--settle-seconds", 0)) == expected
    (new,) = inspect(folder / "etcd-ca.crt")
    assert new["sha256"] != old["sha256"]
    assert {leaf["issuer"] for leaf in inspect(folder / "etcd.crt", folder / "etcd-client.crt")} == {
        new["commonName"]
    }
    assert (folder / "etcd-ca.key").read_text().count("BEGIN") == 1


def test_inspect_fails_on_an_expired_certificate_and_escapes_its_name(tmp_path):
    then = datetime.now(UTC) - timedelta(days=400)
    files = PairFiles.named(tmp_path, "old")
    files.write(issue(new_authority("ca", now=then), "old\x1b[2J\nname", client=True, now=then))
    result = run("certs", "inspect", files.certificate)
    assert result.returncode == 1
    assert "has expired" in result.stderr
    assert "\x1b" not in result.stdout + result.stderr
    assert len(result.stdout.splitlines()) == 2


def test_rotate_fails_on_a_folder_without_certificates(tmp_path):
    with pytest.raises(ToolError, match="found no certificates"):
        call("certs", "rotate", "serving", "--dir", tmp_path)


def test_issue_lists_its_files_as_json(tmp_path):
    report = json.loads(call("certs", "issue", "--dir", tmp_path, "--context", "unused", "-o", "json"))
    assert set(map(Path, report["files"])) == {path for path in tmp_path.rglob("*") if path.is_file()}
