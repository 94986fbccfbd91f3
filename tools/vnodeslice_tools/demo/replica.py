"""One replica of the demo's controller: `python -m vnodeslice_tools.demo.replica IDENTITY RECORD_FILE`.

It reconciles every ConfigMap that it owns back to back. With no idle time between reconciles, any overlap
with another replica shows in the records, and a gap in the records is the pause of a handoff.
"""

import argparse
import asyncio
import logging
import os
import threading
from pathlib import Path

from vnodeslice import Controller, Request, Requeue
from vnodeslice_tools.fleet.records import Recorder, now

RING = "demo"
WORK_SECONDS = 0.25
_WRITE_PERIOD_SECONDS = 0.05


class _Reconciler:
    def __init__(self, identity: str, recorder: Recorder) -> None:
        self._identity = identity
        self._recorder = recorder
        self._next_write = 0.0

    async def reconcile(self, request: Request) -> Requeue | None:
        if request.object is None:
            return None
        version = int(request.object["metadata"]["resourceVersion"])
        number = self._recorder.began(request.key, request.token, version)
        finished = False
        try:
            await asyncio.sleep(WORK_SECONDS)
            await self._sometimes_write(request, number)
            finished = True
        finally:
            self._recorder.ended(number, finished)
        return Requeue(after=0)

    async def _sometimes_write(self, request: Request, number: int) -> None:
        """Write at the end of a reconcile, because a new owner is most likely to miss such a late write."""
        began = now()
        if began < self._next_write:
            return
        self._next_write = began + _WRITE_PERIOD_SECONDS
        written = await request.patch({"data": {"writer": self._identity, "pass": str(number)}})
        self._recorder.wrote(number, began, int(written["metadata"]["resourceVersion"]))


def _exit_when_stdin_closes() -> None:
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description="One replica of the demo's controller. It reads KUBECONFIG.")
    parser.add_argument("identity")
    parser.add_argument("record_file", type=Path)
    parser.add_argument("--namespace", default="demo")
    parser.add_argument("--workers", type=int, default=1000, help="use as many as there are ConfigMaps")
    parser.add_argument("--end-with-stdin", action="store_true", help="exit when standard input closes")
    arguments = parser.parse_args()
    if arguments.end_with_stdin:
        threading.Thread(target=_exit_when_stdin_closes, daemon=True).start()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    Controller(
        ring=RING,
        namespace=arguments.namespace,
        watch_namespace=arguments.namespace,
        resource="v1/configmaps",
        reconcile=_Reconciler(arguments.identity, Recorder(arguments.record_file)).reconcile,
        identity=arguments.identity,
        workers=arguments.workers,
    ).run()


if __name__ == "__main__":
    main()
