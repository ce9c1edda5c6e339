"""What a renamed group and a mistyped topic leave behind."""

from support.waiting import until
from unibus import Bus
from unibus._engine.control import strays

APP = """
    from unibus import Bus
    bus = Bus()
    bus.subscribe("orders", group="invoicing")(print)
    bus.subscribe("order.plcaed", group="g")(print)
"""
WARNINGS = "orders/billing has 1 message and no worker", 'is new. Did you mean "order.placed"?'


def old_bus():
    bus = Bus()
    for topic, group in (("orders", "billing"), ("order.placed", "g"), ("order.paid", "g")):
        bus.subscribe(topic, group=group)(lambda _: None)
    bus.sync.publish("orders", 1)
    bus.sync.close()


def test_doctor_points_them_out(unibus, write):
    old_bus()
    write("app.py", APP.replace("(print)", "(lambda _: None)"))
    details = " ".join(r["detail"] for r in unibus("doctor", "--app", "app", "--json").records)
    assert all(text in details for text in WARNINGS)


async def test_a_worker_points_them_out_after_its_start(monkeypatch, caplog):
    old_bus()
    monkeypatch.setattr(strays, "_OTHERS_START_WITHIN", 0)
    bus = Bus()
    bus.subscribe("orders", group="invoicing")(lambda _: None)
    bus.subscribe("order.plcaed", group="g")(lambda _: None)
    async with bus.running():
        await until(lambda: all(text in caplog.text for text in WARNINGS))
