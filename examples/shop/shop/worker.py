"""`unibus run shop.worker:create_bus`"""

from shop import members, nightly
from shop.orders import handlers as orders
from shop.payments import handlers as payments
from unibus import Bus


def create_bus() -> Bus:
    bus = Bus()
    for router in (orders.router, payments.router, members.router, nightly.router):
        bus.include(router)
    return bus
