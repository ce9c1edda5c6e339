"""Promise 10: an encrypted message comes out whole, and only for a bus with the key."""

import importlib.util

from unibus import InvalidMessage, Message, Reject
from unibus._codec.cipher import new_key
from unibus.testing.contract.checks import Broken, check, equal
from unibus.testing.contract.harness import GROUP, Harness
from unibus.testing.contract.registry import case


async def quote(message: Message[bytes]) -> None:
    raise Reject(message.body.decode())


async def an_encrypted_topic_takes_and_shows_no_clear_text(h: Harness) -> None:
    topic, bus = h.topic(encrypted=True), h.bus(encryption_keys=[new_key()])
    await h.work(topic, quote, bus=bus)
    await bus.publish(topic, b"private", key="k")
    (stored,) = await h.dead(topic, 1)
    check("private" not in repr((stored, stored.body, stored.traceback)), "It is in clear text.")
    (entry,) = await bus.dead_letters(topic, GROUP).list()
    equal((entry.body, entry.error), (b"private", "Reject: private"), "The dead letter")
    try:
        await h.client.publish(topic.name, b"private")
    except InvalidMessage:
        return
    raise Broken("A bus without keys published clear text.")


if importlib.util.find_spec("cryptography"):
    case(10)(an_encrypted_topic_takes_and_shows_no_clear_text)
