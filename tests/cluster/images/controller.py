"""The program of the shipped workload. It runs on every release's library.

It reconciles each of its ConfigMaps back to back, so any overlap with another member shows in the records,
and so does any pause, as an unfinished reconcile.
"""

import asyncio
import logging
import os
import random
from pathlib import Path

from records import Recorder, now

from vnodeslice import ApiError, Controller, Requeue

POD = os.environ["POD_NAME"]
recorder = Recorder(Path(f"/records/{POD}.jsonl"))


async def write(request, number):
    began = now()
    try:
        written = await request.patch({"data": {"writer": POD, "pass": str(number)}})
    except ApiError as error:
        # A conflict with the member's own last write is no pause.
        if error.code != 409:
            raise
    else:
        recorder.wrote(number, began, int(written["metadata"]["resourceVersion"]))


async def reconcile(request):
    if request.object is None or not request.name.startswith("item-"):
        return None
    number = recorder.began(request.key, request.token, int(request.object["metadata"]["resourceVersion"]))
    finished = False
    try:
        await asyncio.sleep(0.25)
        if random.random() < 0.05:
            await write(request, number)
        finished = True
    finally:
        recorder.ended(number, finished)
    return Requeue(after=0)


logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
Controller(ring="web", resource="v1/configmaps", reconcile=reconcile, health_port=8080, workers=100).run()
