"""`unibus run shop.worker:create_bus`"""

from shop import nightly
from shop.orders import handlers as orders
from shop.payments import handlers as payments
from unibus import Bus


def create_bus() -> Bus:
    bus = Bus()
    for router in (orders.router, payments.router, nightly.router):
        bus.include(router)
    return bus
