"""One call to an endpoint, and what each answer means."""

import contextlib
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Annotated

from httpx2 import AsyncClient, TransportError

from unibus import Breaker, ConfigError, Depends, Message, Retry, RetryLater, Router
from webhooks.events import Webhook, webhooks

router = Router()


class Unavailable(Exception):
    """The endpoint may work again by itself."""


class Refused(Exception):
    """Its owner has to act. This is not retried, so it is a dead letter at once."""


DOWN = Unavailable, TransportError, TimeoutError
_BUSY = HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS


async def http_client() -> AsyncIterator[AsyncClient]:
    async with AsyncClient(timeout=10) as client:
        yield client


@router.subscribe(
    webhooks,
    group="delivery",
    per=lambda message: message.payload.tenant,
    rate="20/s",
    breaker=Breaker(on=DOWN, probe="1m"),
    retry=Retry(on=DOWN, delays=["5s", "5m", "30m", "2h", "5h", "10h"]),
    timeout=30,
)
async def deliver(
    message: Message[Webhook], client: Annotated[AsyncClient, Depends(http_client, scope="bus")]
) -> None:
    webhook = message.payload
    # A crash can repeat a call, and the id lets the endpoint see that.
    headers = {"Webhook-Id": message.id}
    # The answer's body is left unread, since a stranger decides how large it is.
    async with client.stream("POST", str(webhook.url), json=webhook.event, headers=headers) as got:
        if got.is_server_error or got.status_code in _BUSY:
            with contextlib.suppress(KeyError, ConfigError):  # It has none, or an unreadable one.
                raise RetryLater(got.headers["Retry-After"])
            raise Unavailable(f"The endpoint answered {got.status_code}.")
        if not got.is_success:
            raise Refused(f"The endpoint answered {got.status_code}.")
