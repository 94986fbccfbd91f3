"""`python recorded_program.py LOG PROGRAM ARGS...` runs a program, and logs its async handlers' runs."""

import functools
import inspect
import itertools
import json
import runpy
import sys
import time
from pathlib import Path

import vnodeslice

numbers = itertools.count()


def recorded(handler):
    if not inspect.iscoroutinefunction(handler):
        return handler

    @functools.wraps(handler)
    async def run(request):
        number, finished = next(numbers), False
        generation = request.object and request.object["metadata"].get("generation")
        began = {"key": request.key, "token": request.token, "start": time.monotonic(), "read": generation}
        print(json.dumps([number, began]), file=log, flush=True)
        try:
            result = await handler(request)
            finished = True
            return result
        finally:
            print(json.dumps([number, {"end": time.monotonic(), "finished": finished}]), file=log, flush=True)

    return run


class RecordedController(vnodeslice.Controller):
    def __init__(self, *, reconcile, **options):
        super().__init__(reconcile=recorded(reconcile), **options)

    def daemon(self, function):
        return super().daemon(recorded(function))


if __name__ == "__main__":
    vnodeslice.Controller = RecordedController
    with Path(sys.argv[1]).open("w") as log:
        sys.argv = sys.argv[2:]
        runpy.run_path(sys.argv[0], run_name="__main__")
