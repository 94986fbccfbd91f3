"""A replica that never collects cyclic garbage by itself, and on SIGUSR1 prints what there is of it."""

import asyncio
import gc
import json
import runpy
import signal
from collections import Counter

from vnodeslice_server.transport import python_gc


def count():
    gc.set_debug(gc.DEBUG_SAVEALL)
    gc.collect()
    gc.set_debug(0)
    found = Counter(getattr(each, "__qualname__", type(each).__qualname__) for each in gc.garbage)
    gc.garbage.clear()
    gc.collect()
    print("census", json.dumps(dict(found.most_common())), flush=True)


async def never(load):
    gc.disable()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, count)


python_gc.collect = never
runpy.run_module("vnodeslice_server", run_name="__main__")
