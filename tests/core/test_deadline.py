"""The port's cheap stand-ins for `asyncio.timeout` and `asyncio.wait`."""

import asyncio

import pytest

from unibus.driver import Deadline, until_done


async def wait_within(deadlines, seconds):
    with Deadline(asyncio.get_running_loop(), seconds) as deadline:
        deadlines.append(deadline)
        await asyncio.Event().wait()


async def test_a_deadline_raises_timeout_and_leaves_the_task_uncancelled():
    deadlines = []
    with pytest.raises(TimeoutError):
        await wait_within(deadlines, 0.001)
    assert deadlines[0].expired
    assert asyncio.current_task().cancelling() == 0


@pytest.mark.parametrize("expired", [False, True])
async def test_a_cancellation_from_outside_is_never_taken_for_a_timeout(expired):
    deadlines = []
    task = asyncio.create_task(wait_within(deadlines, None))
    await asyncio.sleep(0)
    if expired:
        deadlines[0].expire()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


async def test_a_deadline_that_has_ended_interrupts_nothing():
    with Deadline(asyncio.get_running_loop(), 0) as deadline:
        pass
    deadline.expire()
    await asyncio.sleep(0.001)
    assert not deadline.expired


async def test_an_outer_timeout_passes_through_a_deadline():
    deadlines = []
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.001) as outer:
            await wait_within(deadlines, 60)
    assert outer.expired() and not deadlines[0].expired


async def test_until_done_neither_raises_for_the_future_nor_cancels_it():
    future = asyncio.get_running_loop().create_future()
    until_done(future).cancel()
    waiter = until_done(future)
    future.set_exception(OSError())
    await waiter
    await until_done(future)
    assert isinstance(future.exception(), OSError)
