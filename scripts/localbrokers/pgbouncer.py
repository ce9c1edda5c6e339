"""PgBouncer in transaction mode. Its `config` gives the server, as `* = host=... port=...`."""

import os
from pathlib import Path

from .broker import Command, Node
from .install import Unavailable, on_path
from .ports import HOST
from .postgres import Postgres


class PgBouncer(Postgres):
    name = "pgbouncer"
    default_version = ""

    @classmethod
    def _install(cls, version: str) -> Path:
        if not (found := on_path("pgbouncer") or Path("/usr/sbin/pgbouncer")).exists():
            raise Unavailable("install the system's package pgbouncer")
        return found

    def _configure(self, node: Node, extra: str) -> None:
        lines = [
            "[pgbouncer]",
            f"listen_addr = {HOST}",
            f"listen_port = {node.port}",
            "unix_socket_dir =",
            "pool_mode = transaction",
            "default_pool_size = 3",
            # Otherwise a client tends to get its last connection again, and what it left there.
            "server_round_robin = 1",
            "auth_type = scram-sha-256",
            f"auth_file = {node.dir / 'users'}",
            "[databases]",
        ]
        (node.dir / "pgbouncer.ini").write_text("\n".join([*lines, extra, ""]))
        (node.dir / "users").write_text('"postgres" "postgres"\n')

    def _prepare(self) -> None:
        if user := self._user():
            for path in (self.dir, *self.dir.rglob("*")):
                os.chown(path, *user, follow_symlinks=False)

    def _command(self, node: Node) -> Command:
        return [self._program, node.dir / "pgbouncer.ini"]
