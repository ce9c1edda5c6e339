"""An application as an AsyncAPI 3 document."""

import inspect
import math
import re
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from unibus import Bus
from unibus._admin import operations
from unibus._api.topic import Topic, types_of
from unibus._codec import BINARY, JSON
from unibus._codec.events import EventTypes
from unibus._codec.model import validator_for

TOPIC_MESSAGE = "message"
"""A channel's message for the topic's own model. A handler with another model gets its own."""

TYPE = "x-unibus-type"
"""On the message of each event: its name."""
ONLY_EVENTS = "x-unibus-only-events"
"""On the topic's own message, if it is no more than the union of its events."""
UNKNOWN = "x-unibus-unknown"
"""On an operation that takes events: what becomes of a type that it does not know."""

_ONE_SCHEMA = "items", "additionalProperties", "propertyNames", "contains", "not"
_SCHEMA_LISTS = "anyOf", "oneOf", "allOf", "prefixItems"


def describe(
    bus: Bus, topics: Mapping[str, Topic[Any]], *, title: str, version: str
) -> dict[str, Any]:
    """A channel for each topic, and a receive operation for each subscription."""
    # A schedule's topic is no interface: no other service sends to it or receives from it.
    private = {s.topic_name for s in bus.subscriptions if s.schedule}
    subscriptions = [s for s in bus.subscriptions if s.topic_name not in private]
    topics = {name: topic for name, topic in topics.items() if name not in private}
    defined = set(topics)
    topics = {s.topic_name: Topic(s.topic_name) for s in subscriptions} | topics
    models: dict[tuple[str, str], TypeAdapter[Any]] = {}
    channels = {name: _channel(topics[name], name in defined) for name in sorted(topics)}
    operations: dict[str, Any] = {}

    def add_message(topic: Topic[Any], key: str, model: Any) -> dict[str, Any]:
        plain = BINARY if topic.model is bytes else JSON
        label = topic.codec.content_type if topic.codec else plain
        message: dict[str, Any] = {"contentType": label}
        if model not in (None, Any, bytes):
            models[topic.name, key] = validator_for(model, topic.codec)
            message["name"] = getattr(model, "__name__", key)
        channels[topic.name]["messages"][key] = message
        return message

    for topic in topics.values():
        own = add_message(topic, TOPIC_MESSAGE, topic.model)
        own |= {ONLY_EVENTS: True} if types_of(topic).only_events else {}
        for event, cls in types_of(topic).named().items():
            named = {"ce-type": {"type": "string", "const": event}}
            headers = {"type": "object", "properties": named, "required": ["ce-type"]}
            message = add_message(topic, _event_key(event), cls)
            message |= {"name": event, "title": cls.__name__, "headers": headers, TYPE: event}
    for subscription in subscriptions:
        topic = topics[subscription.topic_name]
        name = f"{topic.name}.{subscription.group or 'temporary'}"
        while name in operations:
            name += "_"
        taken = EventTypes(model := subscription.model(topic), topic.name)
        events = {e: cls for e, cls in types_of(topic).named().items() if taken.find(e) is cls}
        whole = not taken.only_events or len(events) < len(taken.named())
        if (by_type := subscription.by_type) is not None:
            events = {e: c for e, c in events.items() if by_type.handlers.keys() & set(c.__mro__)}
        keys = [_event_key(event) for event in events]
        if whole or not keys:
            keys.insert(0, TOPIC_MESSAGE if model == topic.model else name)
            if model != topic.model:
                add_message(topic, name, model)
        operations[name] = {
            "action": "receive",
            "channel": {"$ref": f"#/channels/{topic.name}"},
            "messages": [{"$ref": f"#/channels/{topic.name}/messages/{key}"} for key in keys],
            "x-unibus-group": subscription.group,
        }
        if subscription.accepts is None and (by_type or taken.only_events):
            operations[name][UNKNOWN] = by_type.unknown if by_type else "dead"
        function = subscription.handler.function
        if inspect.isroutine(function) and (text := inspect.getdoc(function)):
            operations[name]["description"] = text

    payloads, shared = TypeAdapter.json_schemas(
        [(key, "validation", adapter) for key, adapter in models.items()],
        ref_template="#/components/schemas/{model}",
        schema_generator=_Lenient,
    )
    for ((name, key), _), payload in payloads.items():
        channels[name]["messages"][key]["payload"] = _draft_7(_as_json(payload))
    schemas = {name: _draft_7(_as_json(each)) for name, each in shared.get("$defs", {}).items()}
    return {
        "asyncapi": "3.0.0",
        "info": {"title": title, "version": version},
        **_servers(bus),
        "defaultContentType": JSON,
        "channels": channels,
        "operations": operations,
        "components": {"schemas": schemas},
    }


def _event_key(event: str) -> str:
    """A key that needs no escaping in a reference, and is no other event's."""
    return "event-" + re.sub("[^A-Za-z0-9.-]", lambda match: f"_{ord(match[0]):x}_", event)


def _channel(topic: Topic[Any], defined: bool) -> dict[str, Any]:
    channel: dict[str, Any] = {"address": topic.name, "messages": {}}
    # A bare name takes the topic as the broker has it.
    if defined:
        channel |= {"x-unibus-ordered": topic.ordered, "x-unibus-partitions": topic.partitions}
        channel["x-unibus-durable"] = topic.durable
    return channel | ({"x-unibus-key": topic.key} if isinstance(topic.key, str) else {})


def _servers(bus: Bus) -> dict[str, Any]:
    if bus.backend in ("memory", "sqlite"):
        return {}
    host = re.split("[,/]", bus.url.partition("://")[2])[0] or "localhost"
    if bus.backend == "sqs":  # Its URL has a region in place of a host.
        host = operations(bus).service(None).address
    protocol = "amqp" if bus.backend == "rabbitmq" else bus.backend
    server = {"host": host, "protocol": "amqps" if bus.url.startswith("amqps:") else protocol}
    return {"servers": {bus.backend: server | {"x-unibus-namespace": bus.namespace}}}


class _Lenient(GenerateJsonSchema):
    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> dict[str, Any]:
        """A class that only a codec understands, such as a Protobuf message, may be anything."""
        return {}


def _as_json(value: Any) -> Any:
    """Without NaN and the infinities, as in a default or a bound, which JSON does not have."""
    if isinstance(value, dict):
        return {name: _as_json(each) for name, each in value.items() if _is_finite(each)}
    if isinstance(value, list | tuple):
        return [_as_json(each) for each in value if _is_finite(each)]
    return to_jsonable_python(value, fallback=str, inf_nan_mode="null")


def _is_finite(value: object) -> bool:
    return not isinstance(value, float) or math.isfinite(value)


def _draft_7(schema: Any) -> Any:
    """Pydantic writes JSON Schema 2020-12, and AsyncAPI builds on draft 7."""
    if not isinstance(schema, dict):
        return schema
    result = schema | {word: _draft_7(schema[word]) for word in _ONE_SCHEMA if word in schema}
    result |= {word: list(map(_draft_7, schema[word])) for word in _SCHEMA_LISTS if word in schema}
    for word in schema.keys() & {"properties", "patternProperties"}:
        result[word] = {name: _draft_7(each) for name, each in schema[word].items()}
    # AsyncAPI gives this word another meaning. The variants' constant fields say the same.
    result.pop("discriminator", None)
    if "prefixItems" in result:
        if "items" in result:
            result["additionalItems"] = result["items"]
        result["items"] = result.pop("prefixItems")
    if "$ref" in result and len(result) > 1:
        result["allOf"] = [{"$ref": result.pop("$ref")}]
    return result
