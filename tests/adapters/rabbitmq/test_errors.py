"""Refusals that only a cluster gives, in the words of RabbitMQ 4.2."""

import aiormq

from unibus.driver import Busy
from unibus_rabbitmq.client.errors import Peer, translate


def refusal(text):
    return translate(aiormq.ChannelPreconditionFailed(f"PRECONDITION_FAILED - {text}"), Peer("h:1"))


def test_a_stream_whose_local_replica_is_not_running_is_tried_again():
    text = "stream queue 'q' in vhost '/' does not have a running replica on the local node"
    assert isinstance(refusal(text), Busy)
    assert not isinstance(refusal("inequivalent arg 'durable' for queue 'q'"), Busy)
