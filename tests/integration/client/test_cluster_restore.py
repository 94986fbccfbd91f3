"""The cluster's own etcd is restored to an earlier revision, under a member that keeps running."""

import asyncio
import shutil

from tests.support import API, Api, wait_for_async
from vnodeslice import Member

CONFIG_MAPS = "/api/v1/namespaces/default/configmaps"


async def test_a_member_drops_the_objects_that_a_restore_has_undone(new_sandbox, tmp_path):
    sandbox = new_sandbox(replicas=1)
    folders = {sandbox.directory / "data" / name: tmp_path / name for name in ("core-etcd", "core-etcd-wal")}

    def restore():
        for name in ("kube-apiserver", "core-etcd"):
            sandbox.stop(name, grace_seconds=0)
        for data, backup in folders.items():
            shutil.rmtree(data)
            shutil.move(backup, data)
        for name in ("core-etcd", "kube-apiserver"):
            sandbox.restart(name)

    def names():
        return {value["metadata"]["name"] for value in informer.list()}

    with Api(sandbox) as api:
        # The lease outlasts the outage, so the member is not made to list again by losing its slice.
        ring = {"metadata": {"name": "web"}, "spec": {"slices": 1, "leaseDurationSeconds": 600}}
        api.create(f"{API}/namespaces/default/rings", ring)
        api.create(CONFIG_MAPS, {"metadata": {"name": "kept"}})
        for data, backup in folders.items():
            shutil.copytree(data, backup, ignore=shutil.ignore_patterns("*.tmp"))
        for index in range(200):
            api.create(CONFIG_MAPS, {"metadata": {"name": f"undone-{index}"}})
    member = Member("web", namespace="default", watch_namespace="default", kubeconfig=sandbox.kubeconfig)
    informer = member.informer("v1/configmaps")
    async with member:
        await wait_for_async(lambda: len(names()) == 201, "the cache to fill")
        await asyncio.to_thread(restore)
        await wait_for_async(lambda: names() == {"kept"}, "the cache to equal the restored cluster")
