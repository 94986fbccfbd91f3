"""When a member's own watches come back."""

import asyncio
from random import Random

import pytest

from tests.client.proxy import answer, is_watch
from tests.support import wait_for_async
from vnodeslice._api.kinds import RingSpec
from vnodeslice._core.pacing import Pace, Rests, registration_pace, slices_pace


@pytest.mark.parametrize(
    ("slices", "lease", "warm", "rests"),
    [
        (65_536, 2, 60, [0, 0]),
        (65_536, 10, 60, [0, 0]),
        (65_536, 60, 60, [25, 75]),
        (65_536, 60, 8, [4, 75]),
        (200, 60, 60, [0.5, 1.5]),
    ],
)
def test_only_large_rings_with_long_leases_rest_and_never_for_the_warm_timeout(slices, lease, warm, rests):
    spec = RingSpec(slices=slices, warm_timeout_seconds=warm)
    assert [pace(spec, lease).longest_rest for pace in (slices_pace, registration_pace)] == rests


def test_only_the_first_rest_since_a_watch_was_sound_is_long():
    for seed in range(50):
        rests = Rests(Pace(45, 24), Random(seed))
        rests.opened(0)
        assert 12 <= rests.after(0, 45, 20) <= 24
        assert rests.after(40, 45, 55) <= 6, "refused after a long wait"
        rests.opened(60)
        assert rests.after(60, 45, 61) <= 6, "opened, and broken at once"
        rests.opened(70)
        assert 12 <= rests.after(70, 45, 90) <= 24


@pytest.mark.parametrize("lasted", [45, 55.9])
def test_a_watch_that_has_had_its_time_or_gone_silent_does_not_rest(lasted):
    assert Rests(Pace(45, 24), Random(1)).after(0, 45.9, lasted) == 0


async def test_a_member_whose_watch_is_resting_still_learns_that_it_was_asked_to_leave(
    world, proxy, monkeypatch
):
    monkeypatch.setattr("vnodeslice._runtime.registration_pace", lambda spec, lease: Pace(300, 1e9))
    world.ring(slices=1, leaseDurationSeconds=4)
    proxy.inject("members", answer(503), is_watch, times=1)
    controller = world.controller(lambda request: None, kubeconfig=proxy.kubeconfig)
    serving, member = asyncio.create_task(controller.serve()), controller.member
    await wait_for_async(lambda: member.owns("any/key") and member._runtime._watches[1]._resting, "the rest")
    assert not proxy.watches("members")
    world.api.delete(f"{world.ours}/members/{member.name}")
    await asyncio.wait_for(serving, 30)
    assert not world.api.read(f"{world.ours}/members")["items"]
