"""The warning about a key that writes in a loop counts only the changes that the key itself made."""

import asyncio

import pytest

from vnodeslice._controller import write_log


@pytest.mark.parametrize("changes", [False, True])
async def test_a_child_that_someone_else_keeps_changing_is_no_loop(env, caplog, monkeypatch, changes):
    """A Deployment's status changes like this during a rollout, while its parent applies the same spec."""
    monkeypatch.setattr(write_log, "LOOP_SECONDS", 3600)
    env.create_ring()
    env.create("parent")
    done = asyncio.Event()

    async def reconcile(request):
        for turn in range(write_log.LOOP_WRITES + 1):
            data = {"value": str(turn * changes)}
            await request.apply(
                {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "child", "labels": data}}
            )
            env.api.merge(f"{env.secrets}/child", {"metadata": {"annotations": {"turn": str(turn)}}})
        done.set()

    await env.start(reconcile)
    await asyncio.wait_for(done.wait(), 60)
    assert ("has changed the Secret" in caplog.text) == changes
