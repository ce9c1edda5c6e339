"""A lifespan has a task of its own."""

import asyncio
import contextvars

import anyio
import pytest

from support.waiting import until
from unibus import Bus


@pytest.mark.parametrize("library", ["anyio", "asyncio"])
@pytest.mark.parametrize("when", ["running", "stopping"])
async def test_a_failed_background_task_leaves_handlers_their_grace(memory_url, library, when):
    story, fail, finish, stop = [], asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def background():
        await fail.wait()
        story.append("failed")
        raise LookupError

    async def lifespan(bus):
        async with (
            anyio.create_task_group() if library == "anyio" else asyncio.TaskGroup() as group
        ):
            group.start_soon(background) if library == "anyio" else group.create_task(background())
            try:
                yield
            finally:
                story.append("torn down")

    bus = Bus(memory_url, lifespan=lifespan)

    @bus.subscribe("t", group="g")
    async def handler(_):
        story.append("began")
        await finish.wait()
        story.append("finished")

    async def work():
        async with bus.running():
            await bus.publish("t", 1)
            try:
                await stop.wait()
            finally:
                left.append(True)

    left, worker = [], asyncio.create_task(work())
    await until(lambda: story)
    if when == "stopping":
        stop.set()
        await until(lambda: left)
    fail.set()
    await until(lambda: left and "failed" in story)
    for _ in range(50):
        await asyncio.sleep(0)
    finish.set()
    with pytest.raises(ExceptionGroup) as caught:
        await worker
    assert caught.group_contains(LookupError) and not worker.cancelling()
    assert story == ["began", "failed", "finished", "torn down"]


async def test_another_task_may_leave_the_block_as_an_async_fixture_does(memory_url):
    story = []

    async def lifespan(bus):
        async with anyio.create_task_group():
            yield
        story.append("torn down")

    running = Bus(memory_url, lifespan=lifespan).running()
    await asyncio.create_task(running.__aenter__())
    await asyncio.create_task(running.__aexit__(None, None, None))
    assert story == ["torn down"]


async def test_handlers_see_its_variables_and_it_sees_the_blocks_error(memory_url):
    variable, seen = contextvars.ContextVar("v", default=None), []

    async def lifespan(bus):
        token = variable.set("set")
        try:
            yield
        except LookupError:
            seen.append("error")
            variable.reset(token)
            raise

    bus = Bus(memory_url, lifespan=lifespan)
    bus.subscribe("t", group="g")(lambda _: seen.append(variable.get()))
    with pytest.raises(LookupError):
        async with bus.running():
            await bus.publish("t", 1)
            await until(lambda: seen)
            raise LookupError
    assert (seen, variable.get()) == (["set", "error"], None)
