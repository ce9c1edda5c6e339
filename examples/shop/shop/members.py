"""Members: their personal data, a reminder that a trial ends, and a search index."""

from datetime import timedelta

from shop.events import Member, MemberChanged, TrialEnding, members, reindex, reminders
from unibus import Bus, Router

router = Router()


@router.subscribe(members, group="trials")
async def schedule_reminder(member: Member, bus: Bus) -> None:
    """A new end of the trial moves the reminder, and paying cancels it."""
    slot = f"trial:{member.id}"
    if member.trial_ends is None:
        await bus.cancel(reminders, slot)
    else:
        reminder = TrialEnding(member_id=member.id, email=member.email)
        await bus.publish(reminders, reminder, slot=slot, at=member.trial_ends - timedelta(days=1))


@router.subscribe(reminders, group="mail")
async def remind(reminder: TrialEnding) -> None:
    print(f"The trial of member {reminder.member_id} ends tomorrow.", flush=True)


@router.subscribe(members, group="search")
async def schedule_reindex(member: Member, bus: Bus) -> None:
    """A run of changes is indexed once, and at least once a minute."""
    change = MemberChanged(member_id=member.id)
    await bus.publish(reindex, change, slot=member.id, delay="2s", max_wait="1m")


@router.subscribe(reindex, group="search")
async def index(change: MemberChanged) -> None:
    print(f"Member {change.member_id} is indexed.", flush=True)
