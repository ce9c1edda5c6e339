from pydantic import BaseModel, Field

from unibus import Bus, Topic
from unibus.outbox import Outbox
from unibus.outbox.django import engine


class OrderPlaced(BaseModel):
    order_id: int
    item: str = Field(min_length=1)


started = Topic("shop.started", int)
viewed = Topic("item.viewed", str)
placed = Topic("order.placed", OrderPlaced)

bus = Bus()
outbox = Outbox(bus, engine())
