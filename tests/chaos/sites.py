"""A private backend, with proxies between it and its clients."""

import contextlib
import os

import localbrokers
from support.fault_proxy import FaultProxy

BACKENDS = ("sqlite", "rabbitmq", "kafka", "nats", "sqs", "postgres")
REAL_BROKERS = ("rabbitmq", "kafka", "nats")
SERVERS = (*REAL_BROKERS, "postgres")


class Site(contextlib.ExitStack):
    """`url` leads through `proxies`, one for each node, and on SQS through `aws` as well."""

    def __init__(self, backend, folder, *, nodes=1, seed=0, start=localbrokers.start):
        super().__init__()
        self.backend, self.nodes = backend, nodes
        self.broker = self.aws = self.file = None
        self.proxies = []
        try:
            self.url = self._start(folder, seed, start)
        except BaseException:
            self.close()
            raise

    @property
    def label(self):
        return self.backend if self.nodes == 1 else f"{self.backend} x{self.nodes}"

    def _start(self, folder, seed, start):
        if self.backend == "sqlite":
            self.file = folder / "bus.db"
            return f"sqlite:///{self.file}"
        # These two tell their clients where to connect.
        redirects = self.backend in ("kafka", "nats")
        advertise = (lambda node: self._proxy(node.port)) if redirects else None
        self.broker = self.enter_context(start(self.backend, nodes=self.nodes, advertise=advertise))
        url, ports = self.broker.url, [node.port for node in self.broker.nodes]
        if self.backend == "sqs":
            os.environ.update(localbrokers.AWS_ENV)
            self.aws = self.enter_context(FaultProxy(url, seed=seed))
            url, ports = self.aws.url, [self.aws.port]
        if not redirects:
            for port in ports:
                self._proxy(port)
        for proxy in self.proxies:
            url = url.replace(f":{proxy.target_port}", f":{proxy.port}")
        return url

    def _proxy(self, port):
        self.proxies.append(self.enter_context(localbrokers.Proxy(port)))
        return self.proxies[-1].port

    def cut(self):
        for proxy in self.proxies:
            proxy.cut()

    @contextlib.contextmanager
    def unreachable(self):
        """Connections are reset, and new ones refused."""
        for proxy in self.proxies:
            proxy.refuse()
        self.cut()
        try:
            yield
        finally:
            for proxy in self.proxies:
                proxy.accept()

    @contextlib.contextmanager
    def silent(self):
        """Connections stay open. What is sent on them arrives only afterwards."""
        for proxy in self.proxies:
            proxy.stall()
        try:
            yield
        finally:
            for proxy in self.proxies:
                proxy.resume()
