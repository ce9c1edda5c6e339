"""Messages from before a topic's first group, beyond what the contract suite checks."""

import asyncio
import contextlib
import uuid

import pytest

from support.waiting import until
from unibus import Bus, ConfigError, Topic
from unibus.bus import engine_of

pytestmark = pytest.mark.backends("memory", "sqlite")
ORDERS = Topic("orders", int, ordered=True, partitions=2)


def service(bus, *groups, topic=ORDERS):
    def subscribe(group):
        @bus.subscribe(topic, group=group)
        async def handle(number: int):
            seen[group].append(number)

    seen = {group: [] for group in groups}
    for group in groups:
        subscribe(group)
    return seen


async def publish(bus, numbers, topic=ORDERS):
    async with bus:
        for number in numbers:
            await bus.publish(topic, number, key="k")


async def test_the_groups_of_a_declaration_that_crashed_get_them_from_the_next(url, namespace):
    await publish(Bus(url, namespace=namespace), range(3))

    async def crash(topic, groups):
        raise ConfigError("crashed")

    async with Bus(url, namespace=namespace) as crashed:
        engine_of(crashed).runtime().connection.transport.hand_over = crash
        service(crashed, "a")
        with pytest.raises(ConfigError):
            async with crashed.running():
                pass
    for group in ("b", "a"):
        seen = service(bus := Bus(url, namespace=namespace), group)[group]
        async with bus.running():
            await until(lambda seen=seen: seen == [0, 1, 2])


async def test_buses_that_may_not_provision_lose_none(url, namespace):
    await publish(Bus(url, namespace=namespace), [0])
    await publish(Bus(url, namespace=namespace, provision=False), [1])
    service(declaring := Bus(url, namespace=namespace), "a")
    await publish(declaring, [])
    seen = service(worker := Bus(url, namespace=namespace, provision=False), "a")
    async with worker.running():
        await until(lambda: seen["a"] == [0, 1])


async def test_past_their_size_the_oldest_go_and_are_counted(url, namespace, monkeypatch):
    for module in ("unibus_memory.broker", "unibus_sqlite.retention"):
        monkeypatch.setattr(f"{module}.EARLY_BYTES", 3000)
    await publish(Bus(url, namespace=namespace), range(50))
    seen = service(worker := Bus(url, namespace=namespace), "a")["a"]
    async with worker.running():
        await until(lambda: 49 in seen)
        warning = (await worker.health()).warnings["orders/a"]
    assert seen == list(range(seen[0], 50))
    assert f"removed {seen[0]} of" in warning


async def test_they_are_kept_beyond_the_history(tmp_path):
    url = f"sqlite:///{tmp_path}/bus.db?history_bytes=0"
    await publish(Bus(url), range(5))
    seen = service(worker := Bus(url), "a")
    async with worker.running():
        await until(lambda: seen["a"] == list(range(5)))


async def test_each_of_several_brokers_hands_over_its_own(url, namespace):
    urls, topic = [url, f"memory://{uuid.uuid4().hex}"], Topic("orders", int)
    for number, each in enumerate(urls):
        await publish(Bus(each, namespace=namespace), [number], topic)
    seen = service(worker := Bus(urls, namespace=namespace), "a", "b", topic=topic)
    async with worker.running():
        await until(lambda: sorted(seen["a"]) == sorted(seen["b"]) == [0, 1])


async def test_a_publisher_that_names_a_group_races_its_service(url, namespace):
    topic = Topic("orders", int, groups=["a", "b"])
    seen = service(worker := Bus(url, namespace=namespace), "a", topic=topic)
    await asyncio.gather(publish(Bus(url, namespace=namespace), [0], topic), publish(worker, []))
    async with worker.running():
        await until(lambda: seen["a"] == [0])
        assert (await worker.stats("orders", "b")).ready == 1


async def test_bus_test_waits_for_them(bus_test):
    @contextlib.asynccontextmanager
    async def lifespan(bus):
        await bus.publish(ORDERS, 1, key="k")
        yield

    seen = service(worker := Bus(), "a")
    async with bus_test(Bus(lifespan=lifespan), worker) as test:
        await test.idle()
        assert seen == {"a": [1]}


@pytest.mark.parametrize("groups", ["billing", 7, ["no spaces"]])
def test_groups_must_be_a_list_of_names(groups):
    with pytest.raises(ConfigError):
        Topic("orders", groups=groups)
