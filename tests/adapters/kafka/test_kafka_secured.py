"""One private broker with TLS, SASL and ACLs, and Kafka's defaults for creation and leases."""

import asyncio
import base64
import hashlib
import json
import logging
import socket
import struct
import time
from types import SimpleNamespace

import pytest
import trustme
from aiokafka.conn import OAuthAuthenticator, create_conn
from aiokafka.protocol.admin import CreateAclsRequest
from cryptography.hazmat.primitives import serialization

from support.waiting import until
from unibus import AccessDenied, PublishError, Retry, Topic
from unibus._admin.application import Application, declare
from unibus.driver import Disconnected, Envelope, GroupSpec, NotFound, TopicSpec

pytestmark = pytest.mark.xdist_group("kafka-private")

SECRET = "s3cret-w0rd"
GROUP = GroupSpec(TopicSpec("orders", partitions=1), "g")
MODULE = "org.apache.kafka.common.security"
TOPIC, CONSUMER_GROUP = 2, 3
READ, WRITE, DESCRIBE_CONFIGS = 3, 4, 10


@pytest.fixture(scope="module")
def secured(start_broker, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kafka-tls")
    ca = trustme.CA()
    ca.cert_pem.write_to_path(folder / "ca.pem")
    client = ca.issue_cert("client.test", common_name="admin")
    client.private_key_and_cert_chain_pem.write_to_path(folder / "client.pem")
    stranger = trustme.CA().issue_cert("client.test", common_name="admin")
    stranger.private_key_and_cert_chain_pem.write_to_path(folder / "stranger.pem")
    server = ca.issue_cert("127.0.0.1")
    key = serialization.load_pem_private_key(server.private_key_pem.bytes(), None).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (folder / "server.pem").write_bytes(key + server.cert_chain_pems[0].bytes())

    def config(node):
        mutual, sasl, clear, _ = node.spare_ports
        listeners = (
            f"SSL://127.0.0.1:{mutual},SASL_SSL://127.0.0.1:{sasl},"
            f"SASL_PLAINTEXT://127.0.0.1:{clear}"
        )
        jaas = {
            "plain": f'plain.PlainLoginModule required user_admin="{SECRET}" user_app="{SECRET}"',
            "scram-sha-256": "scram.ScramLoginModule required",
            "scram-sha-512": "scram.ScramLoginModule required",
            "oauthbearer": "oauthbearer.OAuthBearerLoginModule required "
            'unsecuredLoginStringClaim_sub="broker"',
        }
        logins = "\n".join(
            f"listener.name.{listener}.{mechanism}.sasl.jaas.config = {MODULE}.{login};"
            for listener in ("sasl_ssl", "sasl_plaintext")
            for mechanism, login in jaas.items()
        )
        return f"""
            listeners = {listeners}
            advertised.listeners = {listeners}
            ssl.keystore.type = PEM
            ssl.keystore.location = {folder / "server.pem"}
            ssl.truststore.type = PEM
            ssl.truststore.location = {folder / "ca.pem"}
            listener.name.ssl.ssl.client.auth = required
            ssl.principal.mapping.rules = RULE:^.*CN=([a-z]+).*$/$1/,DEFAULT
            sasl.enabled.mechanisms = {",".join(jaas).upper()}
            {logins}
            authorizer.class.name = org.apache.kafka.metadata.authorizer.StandardAuthorizer
            super.users = User:ANONYMOUS;User:admin
            listener.name.sasl_plaintext.oauthbearer.connections.max.reauth.ms = 3000
            auto.create.topics.enable = true
            group.min.session.timeout.ms = 6000
        """

    broker = start_broker("kafka", config=config)
    for mechanism, name in enumerate(("sha256", "sha512"), 1):
        add_scram_user(broker.nodes[0].port, mechanism, name)
    mutual, sasl, clear, _ = broker.nodes[0].spare_ports
    return SimpleNamespace(
        broker=broker,
        folder=folder,
        ports=SimpleNamespace(mutual=mutual, sasl=sasl, clear=clear),
        mutual=f"kafka://127.0.0.1:{mutual}?tls_ca={folder}/ca.pem",
        sasl=lambda user="": f"kafka://{user}127.0.0.1:{sasl}?tls_ca={folder}/ca.pem",
    )


def add_scram_user(port, mechanism, name):
    """AlterUserScramCredentials, which aiokafka does not have."""

    def compact(data):
        return bytes([len(data) + 1]) + data

    salted = hashlib.pbkdf2_hmac(name, SECRET.encode(), b"salt", 4096)
    user = compact(b"admin") + struct.pack(">bi", mechanism, 4096) + compact(b"salt")
    request = struct.pack(">hhihb", 51, 0, 1, 0, 0) + b"\1\2" + user + compact(salted) + b"\0\0"
    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        connection.sendall(len(request).to_bytes(4) + request)
        answer = connection.makefile("rb")
        assert compact(b"admin") + b"\0\0" in answer.read(int.from_bytes(answer.read(4)))


@pytest.fixture
def url(secured):
    return secured.broker.url


def token(lifetime=600):
    claims = {"sub": "admin", "iat": time.time() - 900, "exp": time.time() + lifetime}
    parts = [json.dumps(part).encode() for part in ({"alg": "none"}, claims)]
    return "".join(base64.urlsafe_b64encode(part).decode().rstrip("=") + "." for part in parts)


async def round_trip(rig, url, **options):
    transport = await rig.declared(GROUP, url=url, **options)
    await rig.send(transport, GROUP.topic, b"hello")
    (delivery,) = await rig.take(await transport.receiver(GROUP, 8), 1)
    assert delivery.body == b"hello"
    return transport


async def refusal(rig, url, **options):
    with pytest.raises(AccessDenied) as caught:
        async with rig.bus(url, options=options, connect_timeout=120):
            pass
    return str(caught.value)


async def test_a_client_certificate_is_accepted(rig, secured):
    await round_trip(rig, secured.mutual.partition("?")[0], **certificates(secured, "client"))


def certificates(secured, name):
    return {"tls_ca": secured.folder / "ca.pem", "tls_cert": secured.folder / f"{name}.pem"}


async def test_a_missing_or_unknown_client_certificate_is_refused(rig, secured):
    assert "client certificate" in await refusal(rig, secured.mutual)
    stranger = f"{secured.mutual}&tls_cert={secured.folder}/stranger.pem"
    assert "client certificate" in await refusal(rig, stranger)


async def test_a_wrong_host_name_or_an_unknown_ca_is_refused(rig, secured):
    url = secured.sasl(f"admin:{SECRET}@")
    assert "mismatch" in await refusal(rig, url.replace("127.0.0.1", "localhost"))
    assert "not trusted" in await refusal(rig, url.partition("?")[0], tls=True)


@pytest.mark.parametrize("sasl", ["PLAIN", "SCRAM-SHA-256", "scram-sha-512"])
async def test_a_password_works_and_a_wrong_one_fails_by_name(rig, secured, sasl, caplog):
    caplog.set_level(logging.DEBUG)
    url = secured.sasl(f"admin:{SECRET}@").partition("?")[0]
    await round_trip(rig, url, sasl=sasl, tls_ca=secured.folder / "ca.pem")
    error = await refusal(rig, secured.sasl(f"admin:not-{SECRET}@"), sasl=sasl)
    assert '"admin"' in error
    assert SECRET not in error + caplog.text


async def test_a_token_is_fetched_again_for_each_connection(rig, secured, tmp_path):
    path, url = tmp_path / "token", f"kafka://127.0.0.1:{secured.ports.clear}"
    assert "token_file" in await refusal(rig, url, token_file=path)
    path.write_text(token() + "\n")
    transport = await rig.open(url, token_file=path)
    await transport.close()
    path.write_text(expired := token(-600))
    with pytest.raises(AccessDenied, match="rejected the OAUTHBEARER token") as caught:
        await transport.open()
    assert expired not in str(caught.value)
    path.write_text(token())
    await transport.open()


async def test_a_token_provider_works(rig, secured):
    async def provide():
        return token()

    url = secured.sasl().partition("?")[0]
    await round_trip(rig, url, token_provider=provide, tls_ca=secured.folder / "ca.pem")


async def test_tasks_that_a_token_provider_starts_are_left_alone(rig, secured):
    started, done = [], asyncio.Event()

    async def provide():
        started.append(asyncio.create_task(done.wait()))
        return token()

    url = f"kafka://127.0.0.1:{secured.ports.clear}"
    await (await round_trip(rig, url, token_provider=provide)).close()
    done.set()
    assert len(started) > 3
    assert all(await asyncio.gather(*started))


async def test_extensions_are_sent_and_work_goes_on_when_a_login_expires(rig, secured, monkeypatch):
    logins, step = [], OAuthAuthenticator.step

    async def noting(self, payload):
        if sent := await step(self, payload):
            logins.append(sent[0])
        return sent

    monkeypatch.setattr(OAuthAuthenticator, "step", noting)
    url = f"kafka://127.0.0.1:{secured.ports.clear}"
    url += "?sasl_extensions=logicalCluster=lkc-1,identityPoolId=pool-2"
    transport = await rig.declared(GROUP, url=url, token=token())
    receiver = await rig.join(transport, GROUP)
    await rig.send(transport, GROUP.topic, b"x")
    await receiver.ack(await rig.take(receiver, 1))
    # The probe's, the producer's and the consumer's two connections each log in again.
    enough = len(logins) + 4

    async def renewed():
        await rig.send(transport, GROUP.topic, b"x")
        await receiver.ack(await rig.take(receiver, 1))
        await receiver.flush()
        return len(logins) >= enough

    await until(renewed)
    assert all(b"\1logicalCluster=lkc-1\1identityPoolId=pool-2\1" in login for login in logins)


async def test_a_missing_login_is_pointed_out(rig, secured):
    with pytest.raises(Disconnected, match="SASL login"):
        await rig.open(f"kafka://127.0.0.1:{secured.ports.clear}")


async def allow(rig, secured, *rights):
    """Grant the user app these rights on the namespace's prefix."""
    connection = await create_conn("127.0.0.1", secured.broker.nodes[0].port)
    for kind, operation in rights:
        request = CreateAclsRequest(kind, f"{rig.namespace}.", 4, "User:app", "*", operation, 3)
        assert (await connection.send(request)).creation_responses[0][0] == 0
    await connection.close()
    # Brokers apply changes in order, so the rights hold once a later topic shows.
    await rig.create(f"{rig.namespace}-after-{len(rights)}")


async def test_an_account_that_may_only_send_and_receive_works(rig, secured):
    topic, seen = Topic("orders", partitions=2), []

    def application(url, **settings):
        bus = rig.bus(url, **settings)

        @bus.subscribe(topic, group="g", retry=Retry(attempts=2, delay=0.1))
        async def handle(body: bytes) -> None:
            seen.append(body)
            if len(seen) < 3:
                raise ValueError(body)

        return bus

    await declare(Application(application(rig.url)))
    await allow(rig, secured, (TOPIC, READ), (TOPIC, WRITE), (CONSUMER_GROUP, READ))
    before, url = await rig.topics(), secured.sasl(f"app:{SECRET}@")
    async with application(url, provision=False).running() as bus:
        await bus.publish(topic, b"x")
        letters = bus.dead_letters(topic, "g")
        await until(letters.list)
        assert (await bus.stats(topic, "g")).dead == 1
        assert await letters.redrive() == 1
        await until(lambda: len(seen) == 3)
    assert await rig.topics() == before
    with pytest.raises(AccessDenied, match="ACL"):
        async with rig.bus(url) as bus:
            await bus.delete_topic("orders")


async def test_an_account_that_may_not_add_partitions_creates_them_all_at_once(rig, secured):
    create = 5
    rights = [(TOPIC, right) for right in (READ, WRITE, DESCRIBE_CONFIGS, create)]
    await allow(rig, secured, *rights, (CONSUMER_GROUP, READ))
    transport = await rig.declared(GROUP, url=secured.sasl(f"app:{SECRET}@"))
    receiver = await rig.join(transport, GROUP)
    await rig.send(transport, GROUP, b"retry", not_before=time.time() + 0.3)
    assert (await rig.take(receiver, 1))[0].body == b"retry"


async def test_a_missing_right_to_write_refuses_the_publish(rig, secured):
    await rig.declared(GROUP)
    await allow(rig, secured, (TOPIC, READ), (TOPIC, DESCRIBE_CONFIGS))
    async with rig.bus(secured.sasl(f"app:{SECRET}@"), provision=False) as bus:
        with pytest.raises(PublishError, match="ACL") as caught:
            await bus.publish("orders", b"x")
    assert caught.value.outcome == "refused"


async def test_a_lease_below_the_brokers_minimum_is_raised_to_it(rig):
    transport = await rig.declared(GROUP)
    receiver = await transport.receiver(GroupSpec(GROUP.topic, "g", lease=1), 8)
    await rig.send(transport, GROUP.topic, b"x")
    assert await rig.take(receiver, 1)
    assert receiver.lease == 6


async def test_live_clients_never_make_the_broker_create_a_topic(rig):
    transport = await rig.declared(GROUP)
    receivers = [
        await transport.receiver(group, 8)
        for group in (GROUP, GroupSpec(GROUP.topic, "tmp", temporary=True))
    ]
    await rig.send(transport, GROUP.topic, b"x")
    for receiver in receivers:
        await rig.take(receiver, 1)
    await rig.delete(*await rig.topics())
    (error,) = await transport.send(GROUP.topic, [Envelope(b"y", {}, "token")])
    assert isinstance(error, NotFound)
    for receiver in receivers:
        with pytest.raises(NotFound):
            await rig.take(receiver, 1)
    assert await transport.describe("orders") is None
    assert not await rig.topics()


async def test_closing_leaves_no_task_when_the_broker_is_frozen(rig, secured):
    before = asyncio.all_tasks()
    transport = await rig.declared(GROUP)
    receiver = await transport.receiver(GROUP, 8)
    await rig.send(transport, GROUP.topic, b"x")
    await rig.take(receiver, 1)
    secured.broker.freeze()
    try:
        pending = asyncio.create_task(transport.send(GROUP.topic, [Envelope(b"y", {}, "token")]))
        await asyncio.sleep(0)
        await transport.close()
        assert isinstance((await pending)[0], Disconnected)
        assert asyncio.all_tasks() <= before
    finally:
        secured.broker.thaw()


async def test_a_worker_resumes_after_a_crash_without_waiting_for_its_old_lease(
    rig, secured, caplog
):
    bus, seen = rig.bus(publish_timeout=1), []

    @bus.subscribe("orders", group="g", lease=600)
    async def handle(body: bytes) -> None:
        seen.append(body)

    async def health(ok):
        return (await bus.health()).ok == ok

    async with bus.running():
        await bus.publish("orders", b"before")
        await until(lambda: seen)
        secured.broker.kill()
        try:
            with pytest.raises(PublishError):
                await bus.publish("orders", b"during")
            await until(lambda: health(False))
        finally:
            await asyncio.to_thread(secured.broker.start)
        await until(lambda: health(True))
        await (await rig.producer()).send_and_wait(min(await rig.topics()), b"after")
        await until(lambda: b"after" in seen)
    assert b"during" not in seen
    assert len([r for r in caplog.records if not r.name.startswith("aiokafka")]) < 10
