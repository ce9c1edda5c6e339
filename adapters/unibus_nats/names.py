"""Names of streams, consumers and subjects. Stored data."""

from functools import cache, partial

from unibus.driver import Config, ConfigError, GroupSpec, digest

FORMAT = "1"
OWNERS_FORMAT = "2"


def _token(name: str) -> str:
    """A name as one token of a subject. No name has a `~`, so this is reversible."""
    return name.replace(".", "~")


def _label(readable: tuple[str, ...], identity: tuple[str, ...]) -> str:
    # These become folder names, which are short, and on some systems blind to case.
    words = [word.replace(".", "-")[:32] for word in readable]
    return "_".join([*words, digest(*identity)])


class TopicNames:
    def __init__(self, config: Config, topic: str) -> None:
        self.namespace, self.topic = config.namespace, topic
        self.prefix = f"unibus.{_token(self.namespace)}.{_token(topic)}"
        self.stream = _label(("unibus", self.namespace, topic), (self.namespace, topic))
        self.redrives = f"{self.prefix}.to.*.*"
        self.unused = f"{self.prefix}.none"
        """For the stream that only describes a topic that is not durable."""
        self.groups = f"{self.prefix}.group.>"
        """Matches the subjects of every stream that belongs to one of this topic's groups."""
        self._plain = f"{self.prefix}.msg"
        self.subject: str | None = None
        """The subject that the topic is bound to, if not to the whole of a stream."""
        binding = config.resource(topic)
        self.bound = binding is not None
        if binding is not None:
            self.stream, slash, subject = binding.partition("/")
            self.subject = subject if slash else None
            if not _is_name(self.stream) or (slash and subject.split() != [subject]):
                raise ConfigError(
                    f'The topic "{topic}" is bound to {binding!r}, which is neither STREAM nor '
                    "STREAM/SUBJECT."
                )

    def routed(self, partition: int | None, route: str | None) -> str:
        subject = self._plain if partition is None else f"{self.prefix}.p{partition}"
        return f"{subject}.{route}" if route else subject

    def subjects(self, partition: int | None) -> list[str]:
        """What publishers may use. Tokens after the plain subject are a route."""
        return [self.routed(partition, None), self.routed(partition, ">")]


class GroupNames:
    """Where a group reads and parks messages, and keeps its dead letters."""

    def __init__(self, config: Config, topic: TopicNames, group: str) -> None:
        self.topic, self.group = topic, group
        identity = (topic.namespace, topic.topic, group)
        self.prefix = f"{topic.prefix}.group.{_token(group)}"
        self.retry_stream = _label(("unibus", *identity, "retry"), identity)
        self.dead_stream = _label(("unibus", *identity, "dead"), identity)
        self.aside_stream = _label(("unibus", *identity, "aside"), identity)
        self.owners_stream = _label(("unibus", *identity, "owners"), identity)
        self.owners = f"{self.prefix}.owners"
        self.retry_consumer = "due"
        self.due = f"{self.prefix}.due"
        self.own_consumer = _label((group,), identity)
        binding = config.resource(topic.topic, group)
        self.bound = binding is not None
        self._consumer = self.own_consumer if binding is None else binding
        if not _is_name(self._consumer):
            raise ConfigError(
                f'The group "{group}" on "{topic.topic}" is bound to {binding!r}, which is not '
                "the name of a consumer."
            )

    def consumer(self, partition: int | None) -> str:
        return self._consumer if partition is None else f"{self._consumer}_p{partition}"

    def waiting(self, token: str) -> str:
        """A schedule replaces any other on its subject, so each has its own."""
        return f"{self.prefix}.wait.{token}"

    def side_queue(self, kind: str) -> str:
        return f"{self.prefix}.{kind}"

    def side_stream(self, kind: str) -> str:
        return self.aside_stream if kind == "aside" else self.dead_stream

    def redrive(self, partition: int | str) -> str:
        """In an ordered topic's own stream, read only by this group's consumer of the partition."""
        return f"{self.topic.prefix}.to.{_token(self.group)}.{partition}"


class StateNames:
    """Where a namespace's shared state is. No topic's token begins with `~`."""

    def __init__(self, namespace: str) -> None:
        self.stream = _label(("unibus", namespace, "state"), (namespace,))
        self.everything = f"unibus.{_token(namespace)}.>"
        self._prefix = f"unibus.{_token(namespace)}.~state."

    def subject(self, key: str, *, apart: bool = False) -> str:
        """What is `apart` does not match `subject("*")`."""
        return self._prefix + "beat." * apart + _token(key)

    def key(self, subject: str) -> str:
        return subject.rpartition(".")[2].replace("~", ".")


class Names:
    """The names of one namespace, each worked out once."""

    def __init__(self, config: Config) -> None:
        self.topic = cache(partial(TopicNames, config))
        self._group = cache(lambda topic, group: GroupNames(config, self.topic(topic), group))

    def group(self, group: GroupSpec) -> GroupNames:
        return self._group(group.topic.name, group.name)


def _is_name(text: str) -> bool:
    return text.split() == [text] and not any(character in text for character in ".*>/\\")
