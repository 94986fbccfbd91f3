"""When a member's own watches come back."""

import asyncio
from random import Random

import pytest

from tests.client.proxy import answer, is_watch
from tests.support import wait_for_async
from vnodeslice._api.kinds import RingSpec
from vnodeslice._core.pacing import Pace, ended_early, registration_pace, slices_pace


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


def test_the_first_rest_lets_heartbeats_go_first_and_later_ones_are_short():
    rng = Random(1)
    first, later = ([Pace(300, 24).rest(failures, rng) for _ in range(200)] for failures in (1, 2))
    assert 12 <= min(first) < 13 and 23 < max(first) <= 24
    assert min(later) < 1 and 5 < max(later) <= 6


def test_a_watch_that_lasts_its_whole_seconds_has_not_ended_early():
    assert not ended_early(30.0, 30.9)
    assert ended_early(20.0, 30.9)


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
