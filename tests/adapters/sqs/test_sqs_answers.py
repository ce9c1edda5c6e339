"""What AWS is documented to do and the emulator does not, with its answers injected."""

import subprocess
import sys

import pytest

from adapters.sqs.support import GROUP, TOPIC
from support.fault_proxy import Refuse
from unibus import ConfigError, NotFound, PublishRefused

pytestmark = pytest.mark.backends("sqs")

HIDDEN = Refuse(
    "AWS.SimpleQueueService.NonExistentQueue",
    message="The specified queue does not exist or you do not have access to it.",
)


@pytest.mark.parametrize("provision", [True, False])
async def test_a_publisher_needs_no_right_but_to_send(rig, proxy, plain, provision):
    queue = plain.sqs.create_queue(QueueName=f"{rig.namespace}-jobs")["QueueUrl"]
    proxy.on_request = lambda request: None if "SendMessage" in request.operation else HIDDEN
    async with rig.bus(proxy.url, resources={"jobs": queue}, provision=provision) as bus:
        await bus.publish("jobs", 1)
        assert plain.receive(queue)["Body"] == "1"
        plain.sqs.delete_queue(QueueUrl=queue)
        with pytest.raises(PublishRefused, match="does not exist"):
            await bus.publish("jobs", 2)


async def test_a_worker_that_may_not_look_up_its_queue_is_told_so(rig, proxy):
    await rig.declared(GROUP)
    transport = await rig.open(proxy.url)
    proxy.on_request = lambda request: HIDDEN if request.operation == "GetQueueUrl" else None
    with pytest.raises(NotFound, match=r"sqs:GetQueueUrl.* do not have access"):
        await transport.receiver(GROUP, 8)


async def test_a_topic_in_another_region_gets_no_subscription(rig, plain):
    transport = await rig.open(resources={TOPIC.name: "arn:aws:sns:eu-west-1:123456789012:far"})
    advice = 'Use sqs://eu-west-1, or bind "orders/billing"'
    with pytest.raises(ConfigError, match=advice):
        transport.plan(GROUP)
    with pytest.raises(ConfigError, match=advice):
        await transport.declare_group(GROUP)
    assert not plain.queues()


async def test_the_health_check_asks_for_nothing_outside_the_namespace(rig, proxy):
    transport, asked = await rig.open(proxy.url), []
    proxy.on_request = lambda request: asked.append(request.target or request.params["QueueName"])
    for service in ("sns", "sqs"):
        await transport._aws._ask((service, transport._aws.region))
    assert [name.rpartition(":")[2] for name in asked] == [f"{rig.namespace}-health-check"] * 2


def test_a_function_imports_boto3_before_its_first_event(url):
    code = """
import sys, unibus, unibus.aws
bus = unibus.Bus(sys.argv[1])
assert "boto3" not in sys.modules
unibus.aws.lambda_handler(bus)
assert "boto3" in sys.modules
"""
    subprocess.run([sys.executable, "-c", code, url], check=True)
