"""Putting one question to several members."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from unibus._engine.multi.member import Member
from unibus.driver.tasks import cancel_and_wait
from unibus.errors import Disconnected, UnibusError

T = TypeVar("T")


async def ask(
    members: Sequence[Member],
    call: Callable[[Member], Awaitable[T]],
    *,
    enough: Callable[[T], bool] = lambda _: False,
    patience: float = 0.0,
) -> list[T | UnibusError]:
    """Each member's answer or error. After one that is `enough`, the rest get `patience`."""

    async def one(member: Member) -> T | UnibusError:
        try:
            member.require_up()
            return await member.once(lambda: call(member), None)
        except UnibusError as error:
            return error

    tasks = [asyncio.create_task(one(member)) for member in members]
    try:
        pending = set(tasks)
        while pending:
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            answers = [task.result() for task in done if not task.cancelled()]
            if pending and any(not isinstance(a, UnibusError) and enough(a) for a in answers):
                await asyncio.wait(pending, timeout=patience)
                break
        return [
            task.result()
            if task.done() and not task.cancelled()
            else Disconnected(f"{member.label} did not answer in time.")
            for member, task in zip(members, tasks, strict=True)
        ]
    finally:
        await cancel_and_wait(tasks)


def named(member: Member, error: UnibusError) -> UnibusError:
    """An error that says which broker it is about."""
    if member.label not in str(error) and len(error.args) == 1:
        return type(error)(f"On {member.label}: {error}")
    return error
