"""RabbitMQ, with a private epmd and Erlang cookie for each broker."""

import os
import secrets
import subprocess
from collections.abc import Mapping
from pathlib import Path

from .broker import TIMEOUT, Broker, Command, Node, connect, parse_settings, receive, write_settings
from .install import Unavailable, conda, on_path
from .ports import HOST

VERSION = "4.2.5"

_ERLANG_OPTIONS = "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"
_ERLANG_OPTIONS += " +sbwt none +sbwtdcpu none +sbwtdio none"  # Idle schedulers would spin.
_CONNECTION_START = b"\x00\x0a\x00\x0a"


class RabbitMQ(Broker):
    name = "rabbitmq"
    default_version = VERSION
    clusters = True
    other_ports = ("distribution",)

    @property
    def url(self) -> str:
        return f"amqp://guest:guest@{self._hosts}/"

    @classmethod
    def _install(cls, version: str) -> Path:
        return conda("rabbitmq-server", version) / "bin/rabbitmq-server"

    @classmethod
    def _local(cls) -> Path | None:
        # Debian's and Fedora's command on PATH is a wrapper that switches to the system's user.
        unwrapped = Path("/usr/lib/rabbitmq/bin/rabbitmq-server")
        return unwrapped if unwrapped.exists() else on_path("rabbitmq-server")

    def ctl(self, *args: str, node: int = 0) -> str:
        target = self.nodes[node]
        done = subprocess.run(
            [self._program.with_name("rabbitmqctl"), "-n", _node_name(target), *args],
            env=self._env(target),
            cwd=target.dir,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
            check=False,
        )
        if done.returncode:
            raise RuntimeError(f"rabbitmqctl {' '.join(args[:1])}: {done.stderr}{done.stdout}")
        return done.stdout

    def _configure(self, node: Node, extra: str) -> None:
        settings: dict[str, object] = {
            "listeners.tcp.default": node.address,
            "distribution.listener.interface": HOST,
            "log.console": "true",
            "log.console.use_colors": "off",
            "log.file": "false",
        }
        if len(self.nodes) > 1:
            settings["cluster_formation.peer_discovery_backend"] = "classic_config"
            for peer in self.nodes:
                key = f"cluster_formation.classic_config.nodes.{peer.index + 1}"
                settings[key] = _node_name(peer)
        write_settings(node.dir / "rabbitmq.conf", {**settings, **parse_settings(extra)})
        # By default, a retry that a restart catches between two queues waits for three minutes.
        setting = "{dead_letter_worker_publisher_confirm_timeout, 5000}"
        (node.dir / "advanced.config").write_text(f"[{{rabbit, [{setting}]}}].\n")
        # The caller's config function may have written its own list.
        if not (plugins := node.dir / "enabled_plugins").exists():
            plugins.write_text("[].\n")

    def _prepare(self) -> None:
        cookie = self.dir / ".erlang.cookie"
        cookie.write_text(secrets.token_hex(16))
        cookie.chmod(0o400)
        # Left to itself, Erlang starts an epmd that outlives it.
        self._epmd_port = self._ports.take()
        log = self.dir / "epmd.log"
        self._spawn("epmd", ["epmd"], self._env(self.nodes[0]), log)
        self._await("epmd", self._probe_epmd, log)

    def _env(self, node: Node) -> Mapping[str, str]:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("RABBITMQ_", "ERL_"))}
        return inherited | {
            "PATH": f"{self._program.parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
            "HOME": str(self.dir),
            "ERL_EPMD_ADDRESS": HOST,
            "ERL_EPMD_PORT": str(self._epmd_port),
            "ERL_CRASH_DUMP_SECONDS": "0",
            "RABBITMQ_NODENAME": _node_name(node),
            "RABBITMQ_DIST_PORT": str(node.ports["distribution"]),
            "RABBITMQ_CONF_ENV_FILE": str(node.dir / "rabbitmq-env.conf"),
            "RABBITMQ_CONFIG_FILE": str(node.dir / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(node.dir / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(node.dir / "enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": str(node.dir / "data"),
            "RABBITMQ_LOG_BASE": str(node.dir),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": _ERLANG_OPTIONS,
            "RABBITMQ_SCHEDULER_BUSY_WAIT_THRESHOLD": "none",
            # Bound schedulers would put every node's first scheduler on the same core.
            "RABBITMQ_SCHEDULER_BIND_TYPE": "u",
            "RABBITMQ_CTL_ERL_ARGS": _ERLANG_OPTIONS,
            "RABBITMQ_CTL_DIST_PORT_MIN": "0",
            "RABBITMQ_CTL_DIST_PORT_MAX": "0",
            # Makes the start script exec the VM, so that signals reach the server itself.
            "RUNNING_UNDER_SYSTEMD": "true",
        }

    def _command(self, node: Node) -> Command:
        return [self._program]

    def _probe_epmd(self) -> bool:
        with connect(self._epmd_port) as connection:
            connection.sendall(b"\x00\x01n")  # NAMES_REQ; the reply starts with epmd's port.
            return int.from_bytes(receive(connection, 4)) == self._epmd_port

    def _probe(self, node: Node) -> bool:
        with connect(node.port) as connection:
            connection.sendall(b"AMQP\x00\x00\x09\x01")
            return receive(connection, 11)[7:] == _CONNECTION_START

    def _settle(self) -> None:
        if len(self.nodes) > 1:
            # A node that failed to join still answers clients.
            try:
                self.ctl("await_online_nodes", str(len(self.nodes)), "--timeout", "60")
            except RuntimeError as error:
                raise Unavailable(f"the rabbitmq nodes formed no cluster: {error}") from error


def _node_name(node: Node) -> str:
    return f"rabbit{node.index}@localhost"
