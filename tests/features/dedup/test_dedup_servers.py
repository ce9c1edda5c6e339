"""Stores on private servers, which are secured, frozen and killed."""

import asyncio
import traceback

import psycopg
import pytest
import redis
import trustme

from support.claims import claim, complete, release
from support.waiting import until
from unibus import AccessDenied, BrokerError, Bus, ConfigError, Dedup, Disconnected, Message, Retry

pytestmark = pytest.mark.xdist_group("dedup-private")

SECRET = "s3c#r%t"
QUOTED = "s3c%23r%25t"


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    folder, ca = tmp_path_factory.mktemp("tls"), trustme.CA()
    ca.cert_pem.write_to_path(folder / "ca.pem")
    ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    return folder


@pytest.fixture(scope="module")
def postgres(start_broker):
    return start_broker("postgres")


@pytest.fixture(scope="module")
def redis_server(start_broker, authority):
    def config(node):
        return f"""
            tls-port {node.spare_ports[0]}
            tls-cert-file {authority}/server.pem
            tls-key-file {authority}/server.pem
            tls-auth-clients no
            user app on >{SECRET} ~unibus:dedup:* +eval +get +set +del +pexpire +select
            user reader on >{SECRET} ~* +eval +get
        """

    return start_broker("redis", config=config)


@pytest.fixture(params=["postgres", "redis_server"])
def private(request):
    return request.getfixturevalue(request.param)


def assert_no_secret(error):
    assert "s3c" not in "".join(traceback.format_exception(error))


async def test_a_wrong_password_is_denied_by_the_users_name(private, new_store):
    url = f"{private.url.partition(':')[0]}://nobody:{SECRET}@{private.nodes[0].address}"
    with pytest.raises(AccessDenied, match="nobody") as caught:
        await new_store(url).check()
    assert_no_secret(caught.value)


async def test_a_database_that_does_not_exist_is_a_config_error(private, new_store):
    with pytest.raises(ConfigError, match="999"):
        await new_store(private.url.rpartition("/")[0] + "/999").check()


async def test_postgres_needs_only_the_right_to_change_rows(postgres, new_store, entry):
    store = new_store(f"postgresql://app:{QUOTED}@{postgres.nodes[0].address}/postgres")
    await new_store(postgres.url).check()
    with psycopg.connect(postgres.url, autocommit=True) as admin:
        admin.execute(f"CREATE USER app PASSWORD '{SECRET}'")
        admin.execute("GRANT SELECT ON unibus_formats, unibus_dedup TO app")
        with pytest.raises(AccessDenied, match="unibus_dedup"):
            await store.check()
        admin.execute("GRANT INSERT, UPDATE, DELETE ON unibus_dedup TO app")
    await store.check()
    assert await claim(store, entry, "a", 60) == "granted"
    await store.sweep()


async def test_redis_needs_only_a_few_commands(redis_server, new_store, entry):
    address = redis_server.nodes[0].address
    store = new_store(f"redis://app:{QUOTED}@{address}/1")
    assert await claim(store, entry, "a", 60) == "granted"
    assert await claim(store, entry, "a", 60) == "granted"
    await release(store, entry, "a")
    await complete(store, entry, 60)
    with pytest.raises(AccessDenied):
        await new_store(f"redis://reader:{QUOTED}@{address}/0").check()


async def test_rediss_verifies_the_certificate_and_its_name(redis_server, authority, new_store):
    port, trust = redis_server.nodes[0].spare_ports[0], f"?ssl_ca_certs={authority}/ca.pem"
    await new_store(f"rediss://app:{QUOTED}@127.0.0.1:{port}/0{trust}").check()
    for url in (f"rediss://127.0.0.1:{port}/0", f"rediss://localhost:{port}/0{trust}"):
        with pytest.raises(AccessDenied, match="certificate"):
            await new_store(url).check()


async def test_a_newer_redis_format_is_refused(redis_server, new_store, entry):
    url = f"redis://{redis_server.nodes[0].address}/2"
    with redis.Redis.from_url(url) as client:
        client.set("unibus:dedup:format", 2)
    with pytest.raises(ConfigError, match="Upgrade unibus"):
        await claim(new_store(url), entry, "a", 60)


async def test_a_full_redis_fails_its_check(redis_server, new_store):
    store = new_store(redis_server.url)
    await store.check()
    with redis.Redis.from_url(redis_server.url) as client:
        client.config_set("maxmemory", 1)
        try:
            with pytest.raises(BrokerError, match="memory"):
                await store.check()
        finally:
            client.config_set("maxmemory", 0)
    await store.check()


async def test_a_call_to_a_frozen_server_can_be_cancelled(private, new_store, entry):
    store = new_store(private.url)
    await store.check()
    private.freeze()
    try:
        for _ in ("on an open connection", "while connecting"):
            call = asyncio.create_task(claim(store, entry, "a", 60))
            assert not (await asyncio.wait([call], timeout=0.1))[0]
            call.cancel()
            await asyncio.wait([call], timeout=4)
            assert call.cancelled()
        await store.close()
    finally:
        private.thaw()
    assert await claim(store, entry, "a", 60) == "granted"


async def test_entries_and_stores_outlive_a_killed_server(private, new_store, entry):
    busy, idle = new_store(private.url), new_store(private.url)
    await complete(busy, entry, 600)
    await idle.check()
    await asyncio.to_thread(private.kill)
    try:
        with pytest.raises(Disconnected, match=private.nodes[0].address):
            await claim(busy, entry, "a", 60)
    finally:
        await asyncio.to_thread(private.start)
    for store in (busy, idle):
        assert await claim(store, entry, "a", 60) == "completed"


async def test_messages_wait_for_a_killed_store_and_spend_no_attempt(private, namespace):
    bus, seen = Bus("memory://", namespace=namespace), []
    running, finish = asyncio.Event(), asyncio.Event()

    @bus.subscribe("t", group="g", dedup=Dedup(private.url), retry=Retry(attempts=1))
    async def handle(message: Message[int]):
        seen.append((message.id, message.attempt))
        running.set()
        await finish.wait()

    async def counts(ready, in_flight):
        stats = await bus.stats("t", "g")
        return (stats.ready, stats.in_flight, stats.delayed, stats.dead) == (ready, in_flight, 0, 0)

    async with bus.running():
        await bus.publish("t", 1, id="running")
        await running.wait()
        await asyncio.to_thread(private.kill)
        try:
            finish.set()
            for id in ("running", "waiting"):
                await bus.publish("t", 1, id=id)
            await until(lambda: counts(0, 3))
            health = await bus.health()
            assert not health.ok
            assert "dedup store" in health.reasons["t/g"]
            assert private.nodes[0].address in health.reasons["t/g"]
            assert seen == [("running", 1)]
        finally:
            await asyncio.to_thread(private.start)
        await until(lambda: counts(0, 0))
        assert seen == [("running", 1), ("waiting", 1)]
        assert (await bus.health()).ok


async def test_a_worker_with_a_wrong_store_password_does_not_start(private, namespace):
    url = f"{private.url.partition(':')[0]}://nobody:{QUOTED}@{private.nodes[0].address}"
    bus = Bus("memory://", namespace=namespace)
    bus.subscribe("t", group="g", dedup=Dedup(url))(lambda payload: None)
    with pytest.raises(AccessDenied) as caught:
        async with bus.running():
            pass
    assert_no_secret(caught.value)
