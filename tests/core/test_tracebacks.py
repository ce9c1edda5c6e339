from unibus import Retry
from unibus.testing import BusTest


async def test_a_cause_has_one_traceback_which_begins_in_the_application(bus, caplog):
    @bus.subscribe("t", group="g", retry=Retry(2))
    def handler(n: int):
        if n:
            raise ValueError(n)
        raise ValueError("elsewhere")

    async with BusTest(bus) as test:
        await bus.publish_many("t", range(20))
        await test.idle()
        stored = [entry.traceback for entry in await test.dead()]
    logged = [record.exc_text for record in caplog.records if record.exc_info]
    assert (len(stored), len(logged), caplog.text.count("is dead-lettered")) == (20, 4, 20)
    assert all(text.count("File ") == 1 and __file__ in text for text in stored + logged)
