"""A payload's way from `publish` to a handler, without a bus."""

from unibus import Outgoing
from unibus._codec import decoder_for
from unibus._engine.publish.envelopes import to_envelope
from unibus.driver import Clock


def sent(topic, payload, **options):
    return to_envelope(topic, "/test", Outgoing(payload, **options), Clock())


def arrived(topic, payload, annotation=None, **options):
    envelope = sent(topic, payload, **options)
    decode = decoder_for(annotation or topic.model, topic.codec, topic.name)
    return decode(envelope.body, envelope.headers)
