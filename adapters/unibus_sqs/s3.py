"""Large payloads in S3: `s3://BUCKET[/PREFIX][?region=REGION&endpoint=URL]`."""

import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, TypeVar

from pydantic import ValidationError

from unibus.driver import BlobStore, ConfigError, Url
from unibus_sqs.client.session import Clients
from unibus_sqs.settings import S3Options

T = TypeVar("T")

READ_SECONDS = 20
PATIENCE = 5


class S3Store(BlobStore):
    def __init__(self, url: Url) -> None:
        super().__init__(url)
        if len(url.hosts) != 1 or url.hosts[0][1] is not None or url.username is not None:
            raise ConfigError(
                "Write the blob store as s3://BUCKET/PREFIX. Another server goes in ?endpoint=URL, "
                "and credentials come from the AWS credential chain."
            )
        try:
            options = S3Options.model_validate(url.query)
        except ValidationError as error:
            problem = error.errors()[0]
            raise ConfigError(
                f"The blob store {url}: {': '.join(map(str, [*problem['loc'], problem['msg']]))}. "
                f"Its options are {', '.join(sorted(S3Options.model_fields))}."
            ) from None
        self._bucket = url.hosts[0][0]
        self._prefix = f"{prefix}/" if (prefix := url.path.strip("/")) else ""
        self._clients = Clients(options.region, options, READ_SECONDS)

    async def put(self, name: str, body: bytes) -> None:
        key = self._prefix + name
        await self._call(lambda s3: s3.put_object(Bucket=self._bucket, Key=key, Body=body), key)

    async def get(self, name: str, limit: int) -> bytes:
        key = self._prefix + name

        def read(s3: Any) -> bytes:
            parts, left = [], limit
            with closing(s3.get_object(Bucket=self._bucket, Key=key)["Body"]) as stream:
                while left and (part := stream.read(left)):
                    parts.append(part)
                    left -= len(part)
            return b"".join(parts)

        return await self._call(read, key)

    async def close(self) -> None:
        await self._clients.close()

    async def _call(self, call: Callable[[Any], T], key: str) -> T:
        clients = self._clients
        await clients.start(["s3"])
        request = partial(clients.use, ("s3", None), call, f"s3://{self._bucket}/{key}")
        return await clients.persist(lambda: clients.run(request), time.monotonic() + PATIENCE)
