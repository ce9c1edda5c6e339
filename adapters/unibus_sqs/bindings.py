"""The setting `resources`: existing topics and queues, by ARN, URL or name."""

import os
import re
from dataclasses import dataclass, field
from functools import lru_cache
from urllib.parse import urlsplit

from unibus.driver import Config, ConfigError, GroupSpec, Service, TopicMismatch
from unibus_sqs.names import FIFO
from unibus_sqs.settings import SqsOptions, region_of

_REGION = r"([a-z]+(?:-[a-z]+)+-[0-9]+)"
# sqs.REGION.amazonaws.com and its kin, the older REGION.queue.amazonaws.com, LocalStack's path.
_REGION_IN_URL = re.compile(
    rf"[/.]sqs(?:-fips)?\.{_REGION}\.|//{_REGION}\.queue\.|/queue/{_REGION}/[0-9]{{12}}/"
)
_ARN = re.compile(rf"arn:[a-z-]+:(sns|sqs):{_REGION}:([0-9]+):([\w-]+(?:\.fifo)?)", re.ASCII)
_BY_KEY = "?message_group=key"


@dataclass(frozen=True)
class Address:
    """Where a topic or a queue is. With no account, it is in that of the credentials."""

    service: str
    region: str
    account: str | None
    name: str
    binding: str = field(default="", compare=False)
    """For errors: what the user bound to it, and how they wrote it."""
    by_key: bool = field(default=False, compare=False)
    """Whether the binding of a topic asks for its keys as the FIFO message groups."""

    @property
    def fifo(self) -> bool:
        return self.name.endswith(FIFO)


class Bindings:
    def __init__(self, config: Config, region: str) -> None:
        self._resources, self._region = config.resources, region

    def topic(self, topic: str) -> Address | None:
        """An SNS topic, or a queue if it was given by URL or ARN."""
        return self._get(topic, "sns")

    def topic_queue(self, topic: str) -> Address | None:
        """The queue that stands for a topic, in plain SQS."""
        bound = self.topic(topic)
        return bound if bound and bound.service == "sqs" else None

    def queue_region(self) -> str | None:
        """The region of a topic that is a queue, if there is one."""
        queues = (self.topic_queue(key) for key in self._resources if "/" not in key)
        return next((queue.region for queue in queues if queue), None)

    def group(self, group: GroupSpec) -> Address | None:
        topic, key = group.topic, f"{group.topic.name}/{group.name}"
        bound = self._queue(key)
        if bound and bound.fifo != topic.ordered:
            raise TopicMismatch(
                f'Group "{group.name}" is bound to the {"FIFO" if bound.fifo else "standard"} '
                f'queue {bound.name}, so topic "{topic.name}" needs ordered={bound.fifo}.'
            )
        if queue := self.topic_queue(topic.name):
            if bound is None:
                raise ConfigError(
                    f'Topic "{topic.name}" is the queue {queue.name}, which cannot feed a queue of '
                    f'group "{group.name}". Bind "{key}" to it too, or use an SNS topic.'
                )
            self._check_alone(key, bound, f"{topic.name}/")
        elif not bound and (source := self.topic(topic.name)) and source.region != self._region:
            # SNS redrives only within a region, and drops what it may not deliver to an opt-in one.
            raise ConfigError(
                f'{source.binding}, and group "{group.name}" would be in {self._region}, where SNS '
                f'can lose its messages. Use sqs://{source.region}, or bind "{key}" to a queue '
                "that you have subscribed."
            )
        return bound

    def dead_letters(self, group: GroupSpec) -> Address | None:
        key = f"{group.topic.name}/{group.name}/dead"
        if bound := self._queue(key):
            self._check_alone(key, bound, "")
        return bound

    def _check_alone(self, key: str, bound: Address, prefix: str) -> None:
        for other in self._resources:
            rival = other != key and other.startswith(prefix) and "/" in other
            if rival and self._get(other, "sqs") == bound:
                raise ConfigError(
                    f'"{key}" and "{other}" are both bound to the queue {bound.name}, where each '
                    "would take the other's messages. Give each a queue of its own."
                )

    def _queue(self, key: str) -> Address | None:
        bound = self._get(key, "sqs")
        if bound and bound.service != "sqs":
            raise ConfigError(f"{bound.binding}, which is not a queue.")
        return bound

    def _get(self, key: str, service: str) -> Address | None:
        resource = self._resources.get(key)
        return _parse(key, resource, service, self._region) if resource else None


@lru_cache(maxsize=1024)
def _parse(key: str, resource: str, service: str, region: str) -> Address:
    """`service` and `region` are those of a bare name. A URL's host is read, never contacted."""
    binding = f'"{key}" is bound to {resource}'
    if by_key := "?" in resource:
        if "/" in key or not resource.endswith(FIFO + _BY_KEY):
            raise ConfigError(
                f'{binding}. Only "{_BY_KEY}" can follow the name, and only where a topic, not a '
                "group, is bound to a FIFO topic or queue."
            )
        resource = resource.removesuffix(_BY_KEY)
    if resource.startswith("arn:"):
        if (arn := _ARN.fullmatch(resource)) is None:
            raise ConfigError(f"{binding}, which is not the ARN of an SNS topic or an SQS queue.")
        return Address(arn[1], arn[2], arn[3], arn[4], binding, by_key)
    *path, name = resource.rstrip("/").split("/")
    if path:
        service = "sqs" if "://" in resource or "." in path[0] else service
        if named := _REGION_IN_URL.search(f"//{resource}"):
            region = named[named.lastindex or 0]
        elif "//queue.amazonaws.com/" in resource:
            region = "us-east-1"
    account = path[-1] if path and path[-1].isdecimal() else None
    return Address(service, region, account, name, binding, by_key)


def service(config: Config, topic: str | None) -> Service:
    name, region = "sqs" if topic is None else "sns", region_of(config.url)
    if topic is not None and (bound := Bindings(config, region).topic(topic)):
        name, region = bound.service, bound.region
    endpoint = urlsplit(
        config.options_as(SqsOptions).endpoint
        or os.environ.get(f"AWS_ENDPOINT_URL_{name.upper()}")
        or os.environ.get("AWS_ENDPOINT_URL")
        or f"https://{name}.{region}.amazonaws.com{'.cn' * region.startswith('cn-')}"
    )
    port = endpoint.port or (80 if endpoint.scheme == "http" else 443)
    # The conventions spell the two differently.
    return Service("aws.sns" if name == "sns" else "aws_sqs", endpoint.hostname, port)
