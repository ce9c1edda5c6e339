"""What the parts of the shop say to each other."""

from pydantic import AwareDatetime, BaseModel, SecretStr

from unibus import Topic, event


@event("order.placed")
class OrderPlaced(BaseModel):
    order_id: str
    cents: int
    card_token: str


@event("order.paid")
class OrderPaid(BaseModel):
    order_id: str


@event("order.cancelled")
class OrderCancelled(BaseModel):
    order_id: str
    reason: str


class Deadline(BaseModel):
    order_id: str


class Member(BaseModel):
    id: str
    email: SecretStr
    trial_ends: AwareDatetime | None
    """None once the member pays."""


class TrialEnding(BaseModel):
    member_id: str
    email: SecretStr


class MemberChanged(BaseModel):
    member_id: str


orders = Topic("orders", OrderPlaced | OrderPaid | OrderCancelled, key="order_id", ordered=True)
# A delayed message would hold up its key, so timers have topics of their own.
deadlines = Topic("deadlines", Deadline)
members = Topic("members", Member, key="id", ordered=True, encrypted=True)
reminders = Topic("reminders", TrialEnding, retention="14d", encrypted=True)
reindex = Topic("reindex", MemberChanged)
