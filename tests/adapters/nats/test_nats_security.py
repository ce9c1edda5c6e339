"""TLS, each way of logging in, and limited rights, on a server really configured so."""

import base64
import hashlib
import json
import os
import re
import shutil
import time
import traceback
from pathlib import Path

import nkeys
import pytest
import trustme

from support.waiting import until
from unibus import AccessDenied, Bus, ConfigError, Message, NotFound, PublishRefused, Retry, Topic

pytestmark = pytest.mark.xdist_group("nats-private")

SECRET = "s3cret-word"


@pytest.fixture(scope="module")
def configure(start_broker):
    """`configure(text)` restarts the server, empty, with these lines, and returns its address."""
    broker = start_broker("nats")
    path = broker.nodes[0].dir / "nats.conf"
    base = path.read_text()

    def restart(text):
        broker.kill()
        # Streams of an account that the new configuration lacks would keep the server unhealthy.
        shutil.rmtree(path.with_name("data"))
        path.write_text(f"{base}\n{text}\n")
        broker.start()
        return broker.nodes[0].address

    return restart


@pytest.fixture
def url():
    """Each test has a server of its own making, which is emptied for the next."""
    return "nats://unused"


@pytest.fixture
def works(namespace):
    async def round_trip(url, **options):
        bus, seen = Bus(url, namespace=namespace, options=options), []

        @bus.subscribe("orders", group="billing")
        async def handle(body: bytes):
            seen.append(body)

        async with bus.running():
            await bus.publish("orders", b"hello")
            await until(lambda: seen)
        assert seen == [b"hello"]

    return round_trip


@pytest.fixture
def denied(caplog):
    async def check(url, match, secret=SECRET, **options):
        # Were it tried again, the error would be Disconnected.
        with pytest.raises(AccessDenied, match=match) as caught:
            async with Bus(url, options=options):
                pass
        assert secret not in "".join(traceback.format_exception(caught.value)) + caplog.text

    caplog.set_level("DEBUG")
    return check


@pytest.fixture
def certificates(tmp_path):
    ca = trustme.CA()
    ca.cert_pem.write_to_path(tmp_path / "ca")
    for name, identity in [
        ("server", "127.0.0.1"),
        ("wrong", "other.test"),
        ("client", "app.test"),
    ]:
        certificate = ca.issue_cert(identity)
        certificate.cert_chain_pems[0].write_to_path(tmp_path / name)
        certificate.private_key_pem.write_to_path(tmp_path / f"{name}.key")
    return tmp_path


def tls(folder, name="server", more=""):
    files = f'cert_file: "{folder / name}", key_file: "{folder / name}.key"'
    return f"tls {{ {files}, timeout: 10, {more} }}"


async def test_tls_trusts_a_private_ca_only_when_it_is_given(
    configure, certificates, works, denied
):
    url = f"nats://{configure(tls(certificates))}"
    await works(f"{url}?tls_ca={certificates / 'ca'}")
    await denied(url, "not trusted")


async def test_a_certificate_for_another_host_is_refused(configure, certificates, denied):
    url = f"nats://{configure(tls(certificates, 'wrong'))}"
    await denied(url, "mismatch", tls_ca=certificates / "ca")


async def test_tls_is_never_dropped_for_a_server_without_it(configure, denied):
    await denied(f"nats://{configure('')}?tls=true", "does not offer TLS")


async def test_the_handshake_can_come_first(configure, certificates, works):
    address = configure(tls(certificates, more='handshake_first: "1s"'))
    await works(f"nats://{address}", tls_first=True, tls_ca=certificates / "ca")


async def test_a_client_certificate_logs_in(configure, certificates, works, denied):
    ca = certificates / "ca"
    users = 'authorization { users: [{ user: "app.test" }] }'
    address = configure(
        tls(certificates, more=f'ca_file: "{ca}", verify_and_map: true') + f"\n{users}"
    )
    url = f"nats://{address}?tls_ca={ca}"
    await works(url, tls_cert=certificates / "client", tls_key=certificates / "client.key")
    await denied(url, "tls_cert")
    await denied(
        url, "the certificate", tls_cert=certificates / "wrong", tls_key=certificates / "wrong.key"
    )


async def test_a_password_logs_in(configure, works, denied):
    address = configure('authorization { user: alice, password: "p@ss/word" }')
    await works(f"nats://alice:p%40ss%2Fword@{address}")
    await denied(f"nats://alice:{SECRET}@{address}", 'the user "alice"')
    await denied(f"nats://{address}", "no credentials")


async def test_a_token_logs_in(configure, works, denied):
    address = configure("authorization { token: right }")
    await works(f"nats://{address}", token="right")
    await denied(f"nats://{SECRET}@{address}", "the token")
    await denied(f"nats://{address}?token={SECRET}", "the token")


def key(kind):
    return nkeys.from_seed(nkeys.encode_seed(os.urandom(32), kind))


def jwt(issuer, subject, **claims):
    def part(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    body = {
        "jti": hashlib.sha256(os.urandom(8)).hexdigest(),
        "iat": int(time.time()),
        "iss": issuer.public_key.decode(),
        "sub": subject.public_key.decode(),
        "nats": {"version": 2, **claims},
    }
    head = {"typ": "JWT", "alg": "ed25519-nkey"}
    signed = b".".join(part(json.dumps(piece).encode()) for piece in (head, body))
    return (signed + b"." + part(issuer.sign(signed))).decode()


async def test_an_nkey_logs_in(configure, works, denied):
    user, stranger = key(nkeys.PREFIX_BYTE_USER), key(nkeys.PREFIX_BYTE_USER)
    address = configure(f"authorization {{ users: [{{ nkey: {user.public_key.decode()} }}] }}")
    await works(f"nats://{address}", nkey_seed=user.seed.decode())
    seed = stranger.seed.decode()
    await denied(f"nats://{address}", stranger.public_key.decode(), secret=seed, nkey_seed=seed)


async def test_a_credentials_file_logs_in_and_is_read_again(
    configure, tmp_path, rig, works, denied
):
    operator = key(nkeys.PREFIX_BYTE_OPERATOR)
    system, account, stranger = (key(nkeys.PREFIX_BYTE_ACCOUNT) for _ in range(3))
    unlimited = dict.fromkeys(["subs", "data", "payload"], -1)
    limits = unlimited | {"conn": -1, "wildcards": True}
    storage = dict.fromkeys(["mem_storage", "disk_storage", "streams", "consumer"], -1)
    accounts = {
        system.public_key.decode(): jwt(operator, system, type="account", limits=limits),
        account.public_key.decode(): jwt(
            operator, account, type="account", limits=limits | storage
        ),
    }
    address = configure(
        f'operator: "{jwt(operator, operator, type="operator")}"\n'
        f"system_account: {system.public_key.decode()}\n"
        f"resolver: MEMORY\nresolver_preload: {json.dumps(accounts)}"
    )
    path, url = tmp_path / "app.creds", f"nats://{address}"

    def issue(issuer):
        user = key(nkeys.PREFIX_BYTE_USER)
        lines = ["-----BEGIN NATS USER JWT-----", jwt(issuer, user, type="user", **unlimited)]
        lines += ["------END NATS USER JWT------", "", "-----BEGIN USER NKEY SEED-----"]
        path.write_bytes("\r\n".join([*lines, user.seed.decode()]).encode())
        return user.seed.decode()

    issue(account)
    await works(url, credentials=path)
    transport = await rig.open(url, credentials=path)
    await transport.close()
    await denied(url, "app.creds", secret=issue(stranger), credentials=path)
    with pytest.raises(AccessDenied):
        await transport.open()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"credentials": os.devnull}, "not a NATS credentials file"),
        ({"credentials": "missing.creds"}, "missing.creds"),
        ({"nkey_seed": SECRET}, "not an NKey seed"),
        ({"nkey_seed": SECRET, "token": SECRET}, "only one of"),
    ],
)
async def test_unusable_credentials_are_named_before_connecting(configure, rig, options, cause):
    with pytest.raises(ConfigError, match=cause) as caught:
        await rig.open(f"nats://{configure('')}", **options)
    assert SECRET not in str(caught.value)


def documented_rights(namespace):
    """The subjects that the manual lists for an account that only sends and receives."""
    page = (Path(__file__).parents[3] / "docs/backends/nats.md").read_text()
    block = re.search(r"publish: (\[.*?\])", page, re.DOTALL)[1]
    return json.loads(block.replace("NAMESPACE", namespace))


def users(publish, subscribe="_INBOX.>"):
    rights = json.dumps({"publish": publish, "subscribe": [subscribe]})
    app = f"{{ user: app, password: app, permissions: {rights} }}"
    return f"authorization {{ users: [{{ user: admin, password: admin }}, {app}] }}"


@pytest.mark.parametrize("ordered", [False, True])
async def test_an_account_that_only_sends_and_receives_is_enough(configure, namespace, ordered):
    address = configure(users(documented_rights(namespace)))
    topic, runs = Topic("orders", ordered=ordered), []

    def build(user, **settings):
        bus = Bus(f"nats://{user}:{user}@{address}", namespace=namespace, **settings)

        @bus.subscribe(topic, group="billing", retry=Retry(attempts=2, delay=0.05))
        async def handle(message: Message[bytes]):
            runs.append(message.attempt)
            if len(runs) < 3:
                raise ValueError("no")

        return bus

    with pytest.raises(AccessDenied, match=r'"app" publish to "\$JS.API.STREAM.CREATE'):
        async with build("app"):
            pass
    with pytest.raises(NotFound):
        async with build("app", provision=False).running():
            pass
    async with build("admin"):
        pass
    bus = build("app", provision=False)
    async with bus.running():
        await bus.publish(topic, b"x", key="k")
        letters = bus.dead_letters(topic, "billing")
        await until(letters.list)
        assert (await bus.stats(topic, "billing")).dead == 1
        assert await letters.redrive() == 1
        await until(lambda: len(runs) == 3)
    assert runs == [1, 2, 1]


async def test_a_publisher_needs_only_its_subject_and_is_told_what_it_lacks(configure, namespace):
    address = configure(users([f"unibus.{namespace}.orders.msg"]))
    orders, refunds = Topic("orders"), Topic("refunds", encrypted=False)
    async with Bus(f"nats://admin:admin@{address}", namespace=namespace) as admin:
        await admin.publish(orders, b"")
        await admin.publish(refunds, b"")
    async with Bus(f"nats://app:app@{address}", namespace=namespace, provision=False) as bus:
        await bus.publish(orders, b"allowed")
        assert "encrypted=False" in (await bus.health()).warnings["orders"]
        with pytest.raises(PublishRefused, match=f"unibus.{namespace}.refunds.msg"):
            await bus.publish(refunds, b"forbidden")
        assert (await bus.health()).ok


async def test_a_worker_that_may_not_pull_says_so_in_its_health(configure, namespace):
    address = configure(users([r for r in documented_rights(namespace) if "NEXT" not in r]))

    async def handle(body: bytes): ...

    buses = []
    for user in ("admin", "app"):
        bus = Bus(f"nats://{user}:{user}@{address}", namespace=namespace, provision=user == "admin")
        bus.subscribe("orders", group="billing")(handle)
        buses.append(bus)

    async def reasons():
        return (await bus.health()).reasons

    async with buses[0], bus.running():
        assert "CONSUMER.MSG.NEXT" in str(await until(reasons))


async def test_a_forbidden_queue_subscription_is_named(configure, namespace):
    bus = Bus(f"nats://app:app@{configure(users(['>']))}", namespace=namespace)

    @bus.subscribe(Topic("ticks", durable=False), group="billing")
    async def handle(body: bytes): ...

    with pytest.raises(AccessDenied, match=f'subscribe to "unibus.{namespace}.ticks.msg"'):
        async with bus.running():
            pass


async def test_replies_can_use_a_private_inbox(configure, works, denied):
    url = f"nats://app:app@{configure(users(['>'], subscribe='_INBOX_app.>'))}"
    await denied(url, r'subscribe to "_INBOX\.>"')
    await works(url, inbox_prefix="_INBOX_app")
