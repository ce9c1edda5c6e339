"""The subscriptions that a bus has, and the topics that they name."""

from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel

from unibus._api.subscription import Subscription
from unibus._api.topic import Topic, spec_of, types_of
from unibus._codec import Decoder, decoder_for
from unibus._codec.events import name_of
from unibus._engine.connection.backend import Backend
from unibus._engine.connection.connection import Connection
from unibus._util.logs import log
from unibus._util.text import suggest
from unibus.errors import ConfigError, TopicMismatch


class Registry:
    def __init__(self) -> None:
        self.subscriptions: list[Subscription] = []
        self.topics: dict[str, Topic[Any]] = {}
        """The topics that subscriptions defined. A string with one's name stands for it."""
        self._bare: dict[str, Topic[Any]] = {}

    def add(self, subscription: Subscription) -> None:
        topic, name, group = subscription.topic, subscription.topic_name, subscription.group
        if group is not None and any(s.label == subscription.label for s in self.subscriptions):
            raise ConfigError(
                f'Group "{group}" on "{name}" has a handler already. Each handler that should see '
                "every message needs a group of its own."
            )
        # Now, so that a type which pydantic cannot take fails on the line that names it.
        subscription.decoder(definition := self.resolve(topic)[0])
        _warn_if_never_valid(subscription, definition)
        if isinstance(topic, Topic):
            first = self.topics.setdefault(name, topic)
            if not spec_of(first).fits(spec_of(topic)):
                raise TopicMismatch(
                    f'Topic "{name}" is defined twice, with other ordered, partitions or durable.'
                )
            if first.encrypted != topic.encrypted:
                raise TopicMismatch(f'Topic "{name}" is defined twice, with another encrypted.')
        self.subscriptions.append(subscription)

    def resolve(self, topic: Topic[Any] | str) -> tuple[Topic[Any], Topic[Any] | str]:
        """What encodes payloads for a topic, and what to look up on the broker."""
        if isinstance(topic, Topic):
            return topic, topic
        if not isinstance(topic, str):
            raise ConfigError(f"A topic must be a Topic or a name, not {type(topic).__name__}.")
        if defined := self.topics.get(topic):
            return defined, defined
        if topic not in self._bare:
            self._bare[topic] = Topic(topic)
        return self._bare[topic], topic

    def decoder(self, topic: Topic[Any] | str, group: str, limit: int) -> Decoder:
        """What a group's workers decode with, as far as is known. `limit` is `max_body_bytes`."""
        defined = self.resolve(topic)[0]
        for subscription in self.subscriptions:
            if (subscription.topic_name, subscription.group) == (defined.name, group):
                own = subscription.topic
                return subscription.decoder(own if isinstance(own, Topic) else defined, limit)
        return decoder_for(defined.model, defined.codec, defined.name, limit)

    def select(self, groups: Iterable[str] | None) -> list[Subscription]:
        """The subscriptions of some groups, or all."""
        if groups is None:
            return list(self.subscriptions)
        wanted = {groups} if isinstance(groups, str) else set(groups)
        known = {s.group for s in self.subscriptions if s.group is not None}
        for name in sorted(wanted - known):
            raise ConfigError(f"No handler has the group {name!r}.{suggest(name, known)}")
        # Temporary subscriptions belong to the process, whichever groups it runs.
        return [s for s in self.subscriptions if s.group is None or s.group in wanted]


def check_subscription(backend: Backend | Connection, subscription: Subscription) -> None:
    topic, lease = subscription.topic_name, subscription.max_lease
    if subscription.start is not None:
        backend.require(f"{subscription.label} asks for a replay (start=)", lambda has: has.replay)
    if subscription.group is None:
        request = f'A subscription to "{topic}" asks for group=None'
        backend.require(request, lambda has: has.temporary_groups)
    else:
        request = f'Group "{subscription.group}" on "{topic}" asks for a max_lease of {lease:g} s'
        backend.require(request, lambda has: lease <= (has.max_lease or lease))


def _names_sent(model: type[BaseModel]) -> set[str]:
    aliases = (field.serialization_alias or "" for field in model.model_fields.values())
    return {*model.model_fields, *model.model_computed_fields, *aliases}


def _warn_if_never_valid(subscription: Subscription, topic: Topic[Any]) -> None:
    """A handler may have its own view of a topic's model, but not one that lacks what it needs."""
    view, members = subscription.model(topic), types_of(topic).members
    models = [m for m in (view, *members) if isinstance(m, type) and issubclass(m, BaseModel)]
    if topic.codec or view in members or len(models) <= len(members):
        return
    # These can supply fields that no schema shows.
    if view.__pydantic_decorators__.model_validators or any(
        m.model_config.get("extra") == "allow" for m in members
    ):
        return
    required = {
        name: {name, field.validation_alias}
        for name, field in view.model_fields.items()
        if field.is_required() and isinstance(field.validation_alias, str | None)
    }
    sent = map(_names_sent, members)
    missing = [[name for name, names in required.items() if not names & has] for has in sent]
    if all(missing) and not any(issubclass(view, member) and name_of(view) for member in members):
        lacking = min(missing, key=len)[0]
        log.warning(
            '%s: the handler %s takes %s, whose field "%s" the topic\'s model lacks. Its messages '
            "will be dead-lettered as invalid.",
            *(subscription.label, subscription.handler.name, view.__name__, lacking),
        )
