"""Credentials and permissions, on a moto that checks signatures and IAM policies; and TLS."""

import json
import logging
import re
import ssl
import sys
import uuid
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from http.client import HTTPConnection
from pathlib import Path

import pytest
import trustme

from adapters.sqs.support import client
from support.fault_proxy import FaultProxy, Refuse
from support.rig import Rig
from support.waiting import until
from unibus import AccessDenied, Bus, Message, Retry, Topic
from unibus_sqs.client import session

pytestmark = pytest.mark.xdist_group("sqs-private")

DOC = Path(__file__).parents[3] / "docs/backends/sqs.md"


def documented_actions(role):
    row = next(line for line in DOC.read_text().splitlines() if line.startswith(f"| {role}"))
    return re.findall(r"`(s[nq]s:\w+)`", row)


@pytest.fixture(scope="module")
def moto(start_broker):
    return start_broker("sqs")


@contextmanager
def iam_enforced(moto):
    def allow_unchecked(count):
        with closing(HTTPConnection("127.0.0.1", moto.nodes[0].port)) as http:
            http.request("POST", "/moto-api/reset-auth", count, {"Content-Type": "text/plain"})
            assert http.getresponse().status == 200

    allow_unchecked("0")
    try:
        yield
    finally:
        allow_unchecked("inf")


def new_user(moto, actions):
    # AWS covers a batch action by the single one, and GetCallerIdentity needs no permission.
    actions = [*actions, *(f"{action}Batch" for action in actions), "sts:GetCallerIdentity"]
    statement = {"Effect": "Allow", "Action": actions, "Resource": "*"}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
    iam, name = client(moto.url, "iam"), uuid.uuid4().hex
    iam.create_user(UserName=name)
    iam.put_user_policy(UserName=name, PolicyName="unibus", PolicyDocument=policy)
    key = iam.create_access_key(UserName=name)["AccessKey"]
    return {"AccessKeyId": key["AccessKeyId"], "SecretAccessKey": key["SecretAccessKey"]}


def act_as(monkeypatch, user):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", user["AccessKeyId"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", user["SecretAccessKey"])


@pytest.mark.parametrize("ordered", [False, True])
async def test_the_documented_permissions_are_enough(moto, namespace, monkeypatch, ordered):
    everyday = documented_actions("Send") + documented_actions("Receive")
    worker = new_user(moto, everyday)
    admin = new_user(
        moto, everyday + documented_actions("Provision") + documented_actions("Delete")
    )
    topic, attempts = Topic("orders", ordered=ordered), []

    def app(user, **settings):
        act_as(monkeypatch, user)
        bus = Bus(moto.url, namespace=namespace, **settings)

        @bus.subscribe(topic, group="billing", retry=Retry(attempts=2, delay=0.05))
        async def handle(message: Message[bytes]):
            attempts.append(message.attempt)
            if len(attempts) < 3:
                raise ValueError("not yet")

        return bus

    async def buried():
        return (await bus.stats(topic, "billing")).dead

    with iam_enforced(moto):
        with pytest.raises(AccessDenied, match="CreateTopic"):
            async with app(worker):
                pass
        async with app(admin):
            pass
        bus = app(worker, provision=False)
        async with bus.running():
            await bus.publish(topic, b"x", key="k")
            await until(buried)
            assert await bus.dead_letters(topic, "billing").redrive() == 1
            await until(lambda: attempts == [1, 2, 1])
            assert (await bus.health()).ok
        async with app(admin) as bus:
            await bus.delete_topic(topic)


async def test_a_wrong_secret_is_denied_naming_the_key_only(moto, namespace, monkeypatch, caplog):
    user = new_user(moto, ["sns:*"]) | {"SecretAccessKey": "hunter2"}
    act_as(monkeypatch, user)
    with iam_enforced(moto), pytest.raises(AccessDenied, match=user["AccessKeyId"]) as caught:
        async with Bus(moto.url, namespace=namespace, connect_timeout=600):
            pass
    assert "hunter2" not in f"{caught.value}{caplog.text}"


async def test_a_signed_request_that_aws_quotes_stays_out_of_the_error(moto, namespace):
    with FaultProxy(moto.url) as proxy:
        quote = "The canonical string should have been x-amz-security-token:hunter2"
        proxy.on_request = lambda request: Refuse("SignatureDoesNotMatch", 403, quote)
        with pytest.raises(AccessDenied) as caught:
            async with Rig(proxy.url, namespace) as rig:
                await rig.open()
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("states_expiry", [True, False])
async def test_credentials_that_expire_are_fetched_again(
    moto, namespace, monkeypatch, tmp_path, states_expiry
):
    monkeypatch.setattr(session, "RELOAD_SECONDS", 0)
    current, config = tmp_path / "current.json", tmp_path / "config"
    script = f"print(open({str(current)!r}).read())"
    config.write_text(f'[profile app]\ncredential_process = "{sys.executable}" -ISc "{script}"\n')
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))

    def issue(key, minutes):
        fields = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": "testing"}
        if states_expiry:
            fields["Expiration"] = (datetime.now(UTC) + timedelta(minutes=minutes)).isoformat()
        (tmp_path / "next").write_text(json.dumps(fields))
        (tmp_path / "next").replace(current)

    with FaultProxy(moto.url) as proxy:
        bus, seen = Bus(proxy.url, namespace=namespace, options={"profile": "app"}), []

        @bus.subscribe("orders", group="billing")
        async def handle(number: int):
            seen.append(number)

        issue("FIRST", minutes=5)
        async with bus.running():
            await bus.publish("orders", 1)
            await until(lambda: seen == [1])
            issue("SECOND", minutes=60)
            expired = Refuse("ExpiredToken", 403)
            proxy.on_request = lambda request: (
                "FIRST" in request.headers["Authorization"] and expired
            )
            await bus.publish("orders", 2)
            await until(lambda: seen == [1, 2])


async def test_a_failing_refresh_and_debug_logging_show_no_secret_and_do_not_flood(
    moto, namespace, monkeypatch, tmp_path, caplog
):
    current, config = tmp_path / "current.json", tmp_path / "config"
    script = f"cat {current} || {{ echo hunter$((1+1)) >&2; exit 1; }}"
    config.write_text(f'[profile app]\ncredential_process = sh -c "{script}"\n')
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    # botocore tries to refresh these on every request, and goes on using them if it cannot.
    expiry = (datetime.now(UTC) + timedelta(minutes=14)).isoformat()
    secrets = {"SecretAccessKey": "hunter2", "SessionToken": "hunter2", "Expiration": expiry}
    current.write_text(json.dumps({"Version": 1, "AccessKeyId": "testing"} | secrets))
    caplog.set_level(logging.DEBUG)
    async with Bus(moto.url, namespace=namespace, options={"profile": "app"}) as bus:
        current.unlink()
        for number in range(5):
            await bus.publish(Topic("orders", groups=[]), number)
    assert "hunter2" not in caplog.text
    assert [r.name for r in caplog.records if r.levelno > logging.INFO] == ["botocore.credentials"]


@pytest.fixture
def secured(moto, tmp_path):
    """`secured(host)` is a TLS front for moto that asks for a client certificate."""
    ca = trustme.CA()
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    mine = ca.issue_cert("worker")
    mine.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    mine.private_key_pem.write_to_path(tmp_path / "key.pem")

    def front(host):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.verify_mode = ssl.CERT_REQUIRED
        ca.issue_cert(host).configure_cert(context)
        ca.configure_trust(context)
        return FaultProxy(moto.url, tls=context)

    front.options = {f"tls_{name}": tmp_path / f"{name}.pem" for name in ("ca", "cert", "key")}
    return front


async def test_a_private_ca_and_a_client_certificate_can_be_given(secured, namespace):
    with secured("127.0.0.1") as proxy:
        async with Bus(proxy.url, namespace=namespace, options=secured.options) as bus:
            await bus.publish("orders", 1)
        assert proxy.requests["PublishBatch"] == 1


@pytest.mark.parametrize(("host", "trusted"), [("elsewhere.test", True), ("127.0.0.1", False)])
async def test_a_wrong_host_or_an_unknown_ca_is_refused(secured, namespace, host, trusted):
    options = secured.options if trusted else {}
    with secured(host) as proxy, pytest.raises(AccessDenied, match="tls_ca"):
        async with Bus(proxy.url, namespace=namespace, options=options):
            pass
    assert not proxy.requests
