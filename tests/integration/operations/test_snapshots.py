"""Tests `vnodeslice prepare-restore` by restoring its output into a real etcd."""

import base64
import hashlib
import json
import shutil

import pytest

from tests.integration.operations.runbook import command_line, flags
from tests.support.commands import call, run
from tests.support.widgets import connect
from vnodeslice_server.storage.records import GuardedWrite
from vnodeslice_tools.errors import ToolError
from vnodeslice_tools.restore import bolt
from vnodeslice_tools.restore.snapshot import prepare


@pytest.fixture(scope="module")
def sandbox(new_module_sandbox):
    return new_module_sandbox(replicas=0)


def etcdctl(sandbox, *args):
    return sandbox.etcdctl("etcd-0", *map(str, args)).stdout


def contents(sandbox):
    reply = json.loads(etcdctl(sandbox, "get", "", "--from-key", "-wjson"))
    return reply["header"]["revision"], {
        base64.b64decode(kv["key"]).decode(): kv for kv in reply.get("kvs", ())
    }


def restore(sandbox, snapshot, prepared):
    report = json.loads(call("prepare-restore", snapshot, prepared, "-o", "json"))
    etcdctl(sandbox, "snapshot", "status", prepared)  # This command verifies every page.
    sandbox.stop("etcd-0", grace_seconds=0)
    own = flags(command_line(sandbox, "etcd-0"))
    for folder in ("--data-dir", "--wal-dir"):
        shutil.rmtree(own[folder])
    names = ("--data-dir", "--wal-dir", "--name", "--initial-cluster", "--initial-advertise-peer-urls")
    etcdctl(sandbox, "snapshot", "restore", prepared, *(f"{name}={own[name]}" for name in names))
    sandbox.restart("etcd-0")
    return report


@pytest.fixture(scope="module")
def empty(sandbox, tmp_path_factory):
    path = tmp_path_factory.mktemp("snapshots") / "empty.db"
    etcdctl(sandbox, "snapshot", "save", path)
    return path


async def test_a_restore_keeps_unleased_keys_and_exceeds_every_earlier_revision(sandbox, empty, tmp_path):
    etcd = connect(sandbox, "/t")
    try:
        for number in range(400):  # This many keys need two levels of branch pages in bbolt.
            written = await etcd.commit(GuardedWrite(f"{number}", b"x" * (number * 30), 0))
            if number % 4 == 0:
                await etcd.commit(GuardedWrite(f"{number}", None if number % 8 else b"changed", written))
        await etcd.commit(GuardedWrite("member", b"", 0, lease=(await etcd.grant(3600)).id))
    finally:
        await etcd.close()
    old_revision, before = contents(sandbox)
    etcdctl(sandbox, "snapshot", "save", tmp_path / "backup.db")
    del before["/t/member"]

    report = restore(sandbox, tmp_path / "backup.db", tmp_path / "first.db")
    assert report | {"revision": 0} == {
        "snapshotRevision": old_revision,
        "revision": 0,
        "keptKeys": 350,
        "droppedKeys": 1,
    }
    assert contents(sandbox) == (report["revision"], before)
    assert "found 0 leases" in etcdctl(sandbox, "lease", "list")
    past = sandbox.etcdctl("etcd-0", "get", "/t/1", f"--rev={old_revision}", check=False)
    assert "has been compacted" in past.stderr

    # The raised revision survives a crash before any write, and etcd can delete, compact and defragment.
    sandbox.stop("etcd-0", grace_seconds=0)
    sandbox.restart("etcd-0")
    etcdctl(sandbox, "del", "/t/", "--prefix")
    etcdctl(sandbox, "compact", "--physical", report["revision"] + 1)
    etcdctl(sandbox, "defrag")
    assert contents(sandbox) == (report["revision"] + 1, {})

    # The revision also rises with the snapshot of a new etcd, as after losing the data with no backup.
    again = restore(sandbox, empty, tmp_path / "second.db")
    assert contents(sandbox) == (again["revision"], {})
    assert again["revision"] > report["revision"] + 1


def test_a_clock_behind_the_snapshot_is_refused_unless_a_revision_is_given(empty, tmp_path):
    ahead = tmp_path / "ahead.db"
    call("prepare-restore", empty, ahead, "--above", 2**60)
    with pytest.raises(ToolError, match=f"revision {2**60 + 1}, which is ahead of this machine's clock"):
        call("prepare-restore", ahead, tmp_path / "next.db")
    assert prepare(ahead, now_microseconds=0, above=2**61).revision == 2**61 + 1


def with_checksum(data):
    return bytes(data) + hashlib.sha256(data).digest()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:-32], "not made by `etcdctl snapshot save`"),
        (lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:], "checksum does not match"),
        (lambda data: with_checksum(bytes(8192)), "not an etcd snapshot"),
        (lambda data: with_checksum(data[:512]), "beyond the end"),
        (lambda data: with_checksum(bolt.encode({b"other": {}})), "lacks etcd's buckets"),
        (lambda data: with_checksum(bolt.encode({b"key": {b"1": b"\xff"}})), "not an etcd snapshot"),
    ],
)
def test_a_corrupt_snapshot_is_rejected_and_nothing_is_written(empty, tmp_path, damage, cause):
    (tmp_path / "backup.db").write_bytes(damage(empty.read_bytes()))
    with pytest.raises(ToolError, match=cause):
        call("prepare-restore", tmp_path / "backup.db", tmp_path / "prepared.db")
    assert [path.name for path in tmp_path.iterdir()] == ["backup.db"]


def test_no_file_is_overwritten(empty):
    before = empty.read_bytes()
    result = run("prepare-restore", empty, empty)
    assert (result.returncode, result.stderr) == (
        1,
        f"error: {empty} already exists; choose a new file name\n",
    )
    assert empty.read_bytes() == before
