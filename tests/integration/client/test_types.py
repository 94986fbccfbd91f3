"""What mypy makes of a user's handlers."""

import re
import subprocess
import sys
from pathlib import Path

PROGRAM = """
from typing import assert_type

from kubernetes.client import V1Pod

from vnodeslice import BlockingHeld, BlockingRequest, Controller, Object, Request, Requeue, generation_changed


async def on_loop(request: Request) -> Requeue | None:
    assert_type(await request.patch({}), Object)
    assert_type(await request.get("v1/pods", "a"), Object | None)
    assert_type(await request.list("v1/pods", model=V1Pod), list[V1Pod])
    request.patch_status({})  # unused-coroutine
    request.sleep(1)  # unused-coroutine
    await request.delete(propagation="orphan")  # arg-type
    return None


def on_thread(request: BlockingRequest) -> None:
    assert_type(request.set_condition("Ready", True, reason="Done"), Object)
    assert_type(request.get("v1/pods", "a", model=V1Pod), V1Pod | None)
    assert_type(request.list("v1/pods"), list[Object])


def job(held: BlockingHeld) -> None:
    held.sleep(1)


controller = Controller(ring="a", resource="v1/pods", reconcile=on_loop, predicate=generation_changed)
Controller(ring="a", resource="v1/pods", reconcile=on_thread, watch_namespace=["a", "b"])
controller.singleton("job", job)
controller.daemon(on_loop)
controller.daemon(on_thread)
"""


def test_a_forgotten_await_is_reported_and_nothing_else(tmp_path):
    (tmp_path / "handlers.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", str(tmp_path / "handlers.py")]
    output = subprocess.run(
        command, cwd=Path(__file__).parents[3], capture_output=True, text=True, check=False
    )
    found = re.findall(r"handlers.py:(\d+): error: .*\[(.*)\]", output.stdout)
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert found == [(str(number), line.split("# ")[1]) for number, line in lines if "# " in line], (
        output.stdout
    )
