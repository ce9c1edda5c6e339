"""The outbox in a Django project: an engine for the relay, and a migration."""

from typing import Any

import sqlalchemy as sa
from django.db import connections, migrations
from sqlalchemy.schema import CreateIndex, CreateTable, DropTable

from unibus.errors import Unsupported
from unibus.outbox.tables import tables_in

# Keys of OPTIONS that are Django's own, which the driver would refuse.
_DJANGO_OPTIONS = {
    *("pool", "isolation_level", "server_side_binding", "assume_role"),
    *("transaction_mode", "init_command"),
}


def engine(alias: str = "default") -> sa.Engine:
    """An engine for one of the databases in Django's settings. It connects on first use."""
    connection = connections[alias]
    settings = connection.settings_dict
    url = _bare_url(connection).set(database=str(settings["NAME"]) or None)
    if connection.vendor == "postgresql":
        url = url.set(
            username=settings["USER"] or None,
            password=settings["PASSWORD"] or None,
            host=settings["HOST"] or None,
            port=int(settings["PORT"]) if settings["PORT"] else None,
        )
    options = {n: v for n, v in settings["OPTIONS"].items() if n not in _DJANGO_OPTIONS}
    return sa.create_engine(url, connect_args=options)


def create_tables(*, schema: str | None = None) -> Any:
    """A migration operation that creates the tables, and drops them in reverse."""
    tables = tables_in(schema)
    indexes = sorted((i for table in tables for i in table.indexes), key=lambda i: str(i.name))

    def running(*statements: Any) -> Any:
        def run(apps: object, editor: Any) -> None:
            dialect = _bare_url(editor.connection).get_dialect()()
            for statement in statements:
                editor.execute(str(statement.compile(dialect=dialect)), None)

        return run

    return migrations.RunPython(
        running(*map(CreateTable, tables), *map(CreateIndex, indexes)),
        running(*map(DropTable, tables)),
    )


def _bare_url(connection: Any) -> sa.URL:
    if connection.vendor == "sqlite":
        return sa.URL.create("sqlite")
    if connection.vendor == "postgresql":
        return sa.URL.create(f"postgresql+{connection.Database.__name__}")
    raise Unsupported(f"The outbox works on PostgreSQL and SQLite, not {connection.vendor}.")
