"""A private broker with TLS, several accounts and low limits."""

import asyncio
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import pytest
import trustme

import localbrokers
from support.rig import Rig
from support.waiting import until
from unibus import (
    AccessDenied,
    Bus,
    ConfigError,
    Message,
    NotFound,
    PublishError,
    PublishRefused,
    Reject,
    Retry,
    Topic,
)
from unibus._admin.application import Application, declare
from unibus.driver import GroupSpec, SideQueue, TopicSpec, UnibusError

pytestmark = pytest.mark.xdist_group("rabbitmq-private")

PASSWORD = "s3cret/@:%41 é"
# As in docs/backends/rabbitmq.md.
EVERYTHING = {"configure": "^unibus:", "write": r"^(unibus:|amq\.default$)", "read": "^unibus:"}
ACCOUNTS = {
    "admin": EVERYTHING,
    "certified": EVERYTHING,
    "worker": EVERYTHING | {"configure": "^$"},
    "sender": {"configure": "^$", "write": "^unibus:", "read": "^$"},
}
VHOSTS = ("/", "shop/eu", "empty")


@dataclass
class Secured:
    broker: localbrokers.Broker
    folder: Path

    def url(self, user="admin", password=PASSWORD, vhost=""):
        login = f"{user}:{quote(password, safe='')}"
        return f"amqp://{login}@{self.broker.nodes[0].address}/{vhost}"

    def tls_url(self, host="127.0.0.1", login=True, **options):
        files = {"tls_ca": "ca.pem", "tls_cert": "client.pem"}
        options = {name: self.folder / file for name, file in files.items()} | options
        query = "&".join(f"{name}={value}" for name, value in options.items() if value)
        user = f"admin:{quote(PASSWORD, safe='')}@" if login else ""
        return f"amqps://{user}{host}:{self.broker.nodes[0].spare_ports[0]}/?{query}"

    async def ctl(self, *arguments):
        return await asyncio.to_thread(self.broker.ctl, *arguments)

    async def resources(self, vhost):
        listings = await asyncio.gather(
            self.ctl("list_queues", "-s", "-p", vhost, "name"),
            self.ctl("list_exchanges", "-s", "-p", vhost, "name"),
        )
        return {name for name in " ".join(listings).split() if not name.startswith("amq.")}


@pytest.fixture(scope="module")
def secured(start_broker, tmp_path_factory):
    folder, ca = tmp_path_factory.mktemp("secured"), trustme.CA()
    ca.cert_pem.write_to_path(folder / "ca.pem")
    certificates = {
        "server": ca.issue_cert("127.0.0.1"),
        "client": ca.issue_cert("client.test", common_name="certified"),
        "stranger": trustme.CA().issue_cert("client.test", common_name="certified"),
    }
    for name, certificate in certificates.items():
        certificate.private_key_and_cert_chain_pem.write_to_path(folder / f"{name}.pem")
    definitions = {
        "vhosts": [{"name": vhost} for vhost in (*VHOSTS, "forbidden")],
        "users": [{"name": user, "password": PASSWORD, "tags": []} for user in ACCOUNTS],
        "permissions": [
            {"user": user, "vhost": vhost, **rights}
            for user, rights in ACCOUNTS.items()
            for vhost in VHOSTS
        ],
    }
    (folder / "definitions.json").write_text(json.dumps(definitions))

    def config(node):
        (node.dir / "enabled_plugins").write_text("[rabbitmq_auth_mechanism_ssl].\n")
        (node.dir / "advanced.config").write_text("[{rabbit, [{channel_tick_interval, 100}]}].\n")
        return f"""
            listeners.ssl.default = 127.0.0.1:{node.spare_ports[0]}
            ssl_options.cacertfile = {folder}/ca.pem
            ssl_options.certfile = {folder}/server.pem
            ssl_options.keyfile = {folder}/server.pem
            ssl_options.verify = verify_peer
            ssl_options.fail_if_no_peer_cert = true
            ssl_cert_login_from = common_name
            auth_mechanisms.1 = PLAIN
            auth_mechanisms.2 = EXTERNAL
            definitions.import_backend = local_filesystem
            definitions.local.path = {folder}/definitions.json
            max_message_size = 100000
            consumer_timeout = 200
        """

    return Secured(start_broker("rabbitmq", config=config), folder)


def record(bus, topic="orders", group="g"):
    seen = []

    @bus.subscribe(topic, group=group, retry=Retry(delay=0.1))
    async def handle(message: Message[bytes]) -> None:
        seen.append((message.body, message.attempt))
        if message.body == b"bad":
            raise Reject("bad")
        if message.body == b"flaky" and message.attempt == 1:
            raise ValueError("flaky")

    return seen


@pytest.mark.parametrize("options", [{}, {"auth": "external", "login": False}])
async def test_messages_flow_over_mutual_tls(secured, namespace, options):
    bus = Bus(secured.tls_url(**options), namespace=namespace)
    seen = record(bus)
    async with bus.running():
        await bus.publish("orders", b"hello")
        assert await until(lambda: seen) == [(b"hello", 1)]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"host": "localhost"}, "not trusted: Hostname mismatch"),
        ({"tls_ca": None}, "not trusted"),
        ({"tls_cert": None}, "Check the client certificate"),
    ],
)
async def test_a_bad_certificate_is_refused(secured, options, reason):
    with pytest.raises(AccessDenied, match=reason):
        async with Bus(secured.tls_url(**options)):
            pass


async def test_a_client_certificate_of_another_ca_is_refused(secured):
    with pytest.raises(AccessDenied, match="Check the client certificate"):
        async with Bus(secured.tls_url(tls_cert=secured.folder / "stranger.pem")):
            pass


async def test_external_login_without_a_certificate_is_a_config_error(secured):
    with pytest.raises(ConfigError, match="set tls_cert"):
        async with Bus(secured.tls_url(tls_cert=None, auth="external")):
            pass


async def test_a_wrong_password_names_the_user_and_no_secret(secured, caplog):
    caplog.set_level(logging.DEBUG)
    with pytest.raises(AccessDenied, match='user "admin"') as raised:
        async with Bus(secured.url(password="hunter2")):
            pass
    assert "hunter2" not in f"{raised.value!r} {raised.value.__context__!r} {caplog.text}"


@pytest.mark.parametrize("vhost", ["forbidden", "missing"])
async def test_a_closed_virtual_host_is_named(secured, vhost):
    with pytest.raises(AccessDenied, match=vhost):
        async with Bus(secured.url(vhost=vhost)):
            pass


async def test_an_account_that_may_only_send_and_receive_does_everything_else(secured, namespace):
    topic = Topic("orders", retention=3600)
    admin = Bus(secured.url(vhost="shop%2Feu"), namespace=namespace)
    worker, sender = (
        Bus(secured.url(user, vhost="shop%2Feu"), namespace=namespace, provision=False)
        for user in ("worker", "sender")
    )
    record(admin, topic)
    seen = record(worker)
    await declare(Application(admin))
    async with worker.running(), sender:
        await sender.publish_many(topic, [b"flaky", b"bad"])
        letters = worker.dead_letters("orders", "g")
        await until(letters.list)
        assert await letters.redrive() == 1
        await until(lambda: (b"flaky", 2) in seen and seen.count((b"bad", 1)) == 2)
        assert (await worker.stats("orders", "g")).ready == 0
        with pytest.raises((NotFound, PublishRefused), match="unibus declare"):
            await sender.publish("undeclared", b"")


async def test_provisioning_without_the_permission_names_the_resource(secured, namespace):
    bus = Bus(secured.url("worker"), namespace=namespace)
    record(bus)
    with pytest.raises(AccessDenied, match=f"configure access to queue 'unibus:{namespace}:"):
        async with bus:
            pass


async def test_deletion_and_temporary_groups_leave_nothing(secured):
    url = secured.url(vhost="empty")
    worker = Bus(url, namespace="n", options={"stream": True})
    for topic in ("plain", Topic("ordered", ordered=True, partitions=2)):
        record(worker, topic)
        record(worker, topic, None)
    async with worker.running():
        made = await secured.resources("empty")
    assert {"unibus:n:plain/history", "unibus:n:plain:g/delayed", "unibus:n:ordered:g/v2/1"} < made
    assert sum("/temp-" in name for name in made) == 3
    async with Bus(url, namespace="n") as other:
        await other.delete_topic("plain")
        await other.delete_topic("ordered")
    assert await secured.resources("empty") == set()


async def test_the_brokers_consumer_timeout_does_not_take_a_slow_message(secured, namespace):
    bus, runs = Bus(secured.url(), namespace=namespace), []

    async def slow(message: Message[bytes]) -> None:
        runs.append("began")
        await asyncio.sleep(1.5)
        runs.append("ended")

    for group in ("g", None):
        bus.subscribe("orders", group=group)(slow)
    async with bus.running():
        await bus.publish("orders", b"")
        await until(lambda: len(runs) >= 4)
    assert runs == ["began", "began", "ended", "ended"]


async def test_a_body_over_the_brokers_own_limit_is_refused_alone(secured, namespace):
    async with Bus(secured.url(), namespace=namespace) as bus:
        await bus.publish("orders", b"first")
        large, small = await asyncio.gather(
            bus.publish("orders", bytes(100_001)),
            bus.publish("orders", b"", id="small"),
            return_exceptions=True,
        )
    assert isinstance(large, PublishRefused)
    assert "at most 100000" in str(large)
    assert small == "small"


async def test_under_an_alarm_publishes_name_it_and_consumers_go_on(secured, namespace):
    worker = Bus(secured.url(), namespace=namespace)
    seen = record(worker)
    async with (
        worker,
        Bus(secured.url(), namespace=namespace, publish_timeout=2) as publisher,
        Rig(secured.url(), namespace) as rig,
    ):
        await worker.publish("orders", b"backlog")
        aside = SideQueue(GroupSpec(TopicSpec("ledger", ordered=True, partitions=1), "g"), "aside")
        await rig.send(transport := await rig.declared(aside.group), aside, "entry")

        async def failure():
            try:
                await publisher.publish("orders", b"blocked")
            except PublishError as error:
                return error

        await secured.ctl("set_vm_memory_high_watermark", "absolute", "1")
        try:
            assert "alarm (low on memory)" in str(await until(failure))
            assert isinstance(await failure(), PublishRefused)
            assert "alarm" in (await publisher.health()).reasons["connection"]
            async with worker.running():
                await until(lambda: (b"backlog", 1) in seen)
            with pytest.raises(UnibusError, match="alarm"):
                for _ in range(2):  # The broker blocks a connection at its first publish.
                    await transport.send(aside, [rig.envelope("blocked")])
            browser = await transport.browse(aside)
            assert (await browser.next(9))[0].body == b"entry"
            assert not await browser.next(9)
            await browser.close()
        finally:
            await secured.ctl("set_vm_memory_high_watermark", "0.6")

        async def healthy():
            return (await publisher.health()).ok

        await until(healthy)
        await publisher.publish("orders", b"after")


async def test_a_failed_connection_writes_nothing_to_the_clients_log(secured, caplog):
    caplog.set_level(logging.DEBUG)
    with localbrokers.Proxy(secured.broker.nodes[0].port) as proxy:
        url = secured.url().replace(f":{proxy.target_port}/", f":{proxy.port}/")
        async with Bus(url) as bus:

            async def health_is(ok):
                return (await bus.health()).ok == ok

            proxy.refuse()
            proxy.cut()
            await until(lambda: health_is(False))
            proxy.accept()
            await until(lambda: health_is(True))
    assert [record for record in caplog.records if record.name.startswith("aiormq")] == []
