"""The boto3 clients, their credentials and the threads that they run on."""

from __future__ import annotations

import asyncio
import math
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import boto3
import botocore.config
from botocore.exceptions import UnknownRegionError

from unibus.driver import Busy, Disconnected
from unibus_sqs import logs
from unibus_sqs.errors import BadCredentials, ServerFault, translate
from unibus_sqs.settings import AwsOptions
from unibus_sqs.threads import Threads

T = TypeVar("T")

CONNECT_SECONDS = 3
RELOAD_SECONDS = 1


class Clients:
    def __init__(
        self, services: Sequence[str], region: str | None, options: AwsOptions, read_timeout: float
    ) -> None:
        self.threads = Threads(self._drop_connections)
        self.partition = "aws"
        self._services, self._region, self._options = services, region, options
        self._read_timeout = read_timeout
        self._clients: dict[str, Any] = {}
        self._access_key = ""
        self._loading = threading.Lock()
        self._loaded_at = -math.inf

    async def start(self) -> None:
        """Get ready, for the first time or after the threads were closed."""
        self.threads.closed = False
        if not self._clients:
            logs.install()
            await self.threads.run(self._load)

    def endpoint(self, service: str) -> str:
        return str(self._clients[service].meta.endpoint_url)

    async def persist(self, attempt: Callable[[], Awaitable[T]], until: float) -> T:
        """Repeat a call through passing faults."""
        pause = 0.05
        while True:
            try:
                return await attempt()
            except (Busy, Disconnected, ServerFault):
                if self.threads.closed or time.monotonic() + pause > until:
                    raise
            await asyncio.sleep(pause)
            pause = min(2 * pause, 1)

    def use(self, service: str, call: Callable[[Any], T], what: str) -> T:
        """Call a service's client. `what` names the call in errors. Blocks."""
        try:
            return self._use(service, call, what)
        except BadCredentials:
            # boto3 renews credentials that state an expiry. This finds the rest, such as a
            # credentials file that something else keeps fresh.
            self._load()
            return self._use(service, call, what)

    def _use(self, service: str, call: Callable[[Any], T], what: str) -> T:
        try:
            return call(self._clients[service])
        except Exception as cause:
            raise translate(cause, what, self._access_key) from None

    def _load(self) -> None:
        """Look up the credentials and make the clients, unless that has just been done. Blocks."""
        with self._loading:
            if time.monotonic() - self._loaded_at < RELOAD_SECONDS:
                return
            try:
                self._clients = self._new_clients()
            except Exception as cause:
                raise translate(cause, "Setting up the AWS clients", self._access_key) from None
            self._loaded_at = time.monotonic()

    def _new_clients(self) -> dict[str, Any]:
        options = self._options
        options.ssl_context()  # Only for its clear errors: boto3 reads the files itself.
        session: Any = boto3.Session(region_name=self._region, profile_name=options.profile)
        if self._region:
            with suppress(UnknownRegionError):
                self.partition = session.get_partition_for_region(self._region)
        if credentials := session.get_credentials():
            self._access_key = credentials.access_key
        certificate: Any = options.tls_cert and str(options.tls_cert)
        config = botocore.config.Config(
            connect_timeout=CONNECT_SECONDS,
            read_timeout=self._read_timeout,
            # A hidden retry would outlast the core's deadline and blur "refused" with "unknown".
            retries={"mode": "standard", "total_max_attempts": 1},
            max_pool_connections=512,
            parameter_validation=False,
            tcp_keepalive=True,
            client_cert=(certificate, str(options.tls_key)) if options.tls_key else certificate,
        )
        verify = str(options.tls_ca) if options.tls_ca else None
        return {
            name: session.client(name, endpoint_url=options.endpoint, verify=verify, config=config)
            for name in self._services
        }

    def _drop_connections(self) -> None:
        for client in self._clients.values():
            client.close()
