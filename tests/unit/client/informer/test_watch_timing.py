"""The delay before a broken watch reconnects."""

import asyncio
from random import Random

import pytest

from vnodeslice import Unreachable
from vnodeslice._informer.collection_reader import ListTarget
from vnodeslice._informer.reflector import CollectionWatch
from vnodeslice._informer.watch_timing import ReconnectDelay, WatchTiming


def test_only_the_first_delay_since_a_watch_was_stable_is_long():
    for seed in range(50):
        delays = ReconnectDelay(WatchTiming(45, 24), Random(seed))
        delays.opened(0)
        assert 8 <= delays.after(0, 45, 20) <= 24
        assert delays.after(40, 45, 55) <= 6, "refused after a long wait"
        delays.opened(60)
        assert delays.after(60, 45, 61) <= 6, "opened, and broken at once"
        delays.opened(70)
        assert 8 <= delays.after(70, 45, 90) <= 24


@pytest.mark.parametrize("lasted", [45, 55.9])
def test_a_watch_that_timed_out_or_went_silent_reconnects_at_once(lasted):
    assert ReconnectDelay(WatchTiming(45, 24), Random(1)).after(0, 45.9, lasted) == 0


def test_a_broken_watch_waits_for_its_permission_to_reconnect():
    async def main():
        opened, asked = asyncio.Queue(), asyncio.Event()

        class Broken:
            def stream(self, path, **options):
                opened.put_nowait(path)
                raise Unreachable("refused")

        timing = WatchTiming(45, may_reconnect=lambda now: bool(asked.set()))
        watch = CollectionWatch(Broken(), ListTarget("things", "/things"), print, timing=timing)
        watch.store.finish_list(watch.store.begin_list(0), 7)
        watch.start()
        for _ in range(2):
            await asked.wait()
            asked.clear()
        assert opened.qsize() == 1
        opened.get_nowait()
        watch.skip_reconnect_delay()
        assert await opened.get() == "/things"
        await watch.close()

    asyncio.run(asyncio.wait_for(main(), 60))
