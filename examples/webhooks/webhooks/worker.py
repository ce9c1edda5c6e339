"""`unibus run webhooks.worker:create_bus`"""

from unibus import Bus
from webhooks import delivery


def create_bus() -> Bus:
    bus = Bus()
    bus.include(delivery.router)
    return bus
