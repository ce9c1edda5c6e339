"""A subscription's session on one broker of several."""

from collections.abc import Sequence

from unibus._engine.consume.dispatcher import Dispatcher
from unibus._engine.consume.keeper import SessionKeeper
from unibus._engine.multi.fanout import named
from unibus._engine.multi.member import Member
from unibus._engine.multi.order import Barrier
from unibus.errors import Busy, Disconnected, UnibusError


class MemberKeeper(SessionKeeper):
    """Its broker may be down at the start, and its faults count as that broker's."""

    def __init__(self, dispatcher: Dispatcher, member: Member, older: Sequence[Member]) -> None:
        group = dispatcher.group
        # A temporary group cannot be counted, so it has each broker's order and no more.
        ordered = group.topic.ordered and not group.temporary
        self._barrier = Barrier(group, member, older) if ordered and older else None
        if self._barrier is not None:
            dispatcher.holds.insert(0, self._barrier.hold)
        self._member = member
        super().__init__(dispatcher, member, member.topology, member.label)

    async def close(self) -> None:
        if self._barrier is not None:
            await self._barrier.close()
        await super().close()

    async def first_join(self) -> None:
        member = self._member
        try:
            member.require_up()
            await member.prepare(self.group.topic.name)
            await member.once(self.join)
        except (Disconnected, Busy) as error:
            self.report(named(member, error))
        except UnibusError as error:
            raise named(member, error) from None

    async def restore(self) -> None:
        self._member.topology.forget(self.group.topic.name)
        await self._member.prepare(self.group.topic.name)
