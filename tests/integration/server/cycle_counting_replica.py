"""A replica whose garbage collector is off. On SIGUSR1 it counts the objects in unreachable cycles."""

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
    print("cycles", json.dumps(dict(found.most_common())), flush=True)


async def count_on_signal(load):
    gc.disable()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, count)


python_gc.collect = count_on_signal
runpy.run_module("vnodeslice_server", run_name="__main__")
