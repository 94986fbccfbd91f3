import asyncio

from vnodeslice_server.transport.rate_limiter import Gathering, LoopRateLimiter


async def turns(passed, count):
    """Who has passed in each turn of the loop that let anybody through."""
    found = []
    for _ in range(count):
        await asyncio.sleep(0)
        found.append(passed[:])
        passed.clear()
    return [each for each in found if each]


async def test_so_many_pass_in_a_turn_in_their_order_and_one_that_gave_up_takes_no_place():
    turnstile, passed = LoopRateLimiter(2), []

    async def enter(number):
        await turnstile.acquire()
        passed.append(number)

    tasks = [asyncio.create_task(enter(number)) for number in range(8)]
    assert await turns(passed, 1) == [[0, 1]]
    tasks[3].cancel()
    tasks.append(asyncio.create_task(enter("late")))
    assert await turns(passed, 10) == [[2, 4], [5, 6], [7, "late"]]
    tasks += [asyncio.create_task(enter(number)) for number in range(3)]
    assert await turns(passed, 10) == [[0, 1], [2]]


async def test_one_that_yields_admits_few_but_never_none_while_the_other_has_a_queue():
    first, passed = LoopRateLimiter(1), []
    second = LoopRateLimiter(8, yields_to=first)

    async def enter(turnstile, name):
        await turnstile.acquire()
        passed.append(name)

    comers = [(first, "a")] * 4 + [(second, "b")] * 12
    tasks = [asyncio.create_task(enter(*each)) for each in comers]
    assert ["".join(turn) for turn in await turns(passed, 10)] == ["ab", "ab", "ab", "a" + "b" * 8, "b"]
    assert all(task.done() for task in tasks)


async def test_those_who_gather_go_on_in_one_turn_and_a_later_one_gathers_anew():
    gathering, passed = Gathering(3600), []

    async def join(number):
        await gathering.join()
        passed.append(number)

    tasks = []
    for number in range(3):
        tasks.append(asyncio.create_task(join(number)))
        assert await turns(passed, 3) == []
    tasks[0].cancel()
    gathering._over.set()
    gathering._seconds = 0
    assert await turns(passed, 3) == [[1, 2]]
    await asyncio.wait_for(join("late"), 30)
