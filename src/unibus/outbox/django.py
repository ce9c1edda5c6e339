"""The outbox in a Django project: an engine for the relay, a migration, and the write itself."""

from typing import Any

import sqlalchemy as sa
from django.db import connections, migrations
from sqlalchemy.schema import CreateIndex, CreateTable, DropTable

from unibus.errors import ConfigError, Unsupported
from unibus.outbox.direct import Direct
from unibus.outbox.tables import CHANNEL, tables_in

__all__ = ["create_tables", "engine"]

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


def write_row(
    connection: Any, table: sa.Table, values: dict[str, Any], *, notify: bool, direct: Direct | None
) -> None:
    if connection.get_autocommit():
        raise ConfigError(
            "Call outbox.add inside transaction.atomic(). Outside it, the message would be "
            "committed apart from the writes that it belongs to."
        )
    quote = connection.ops.quote_name
    name = ".".join(quote(part) for part in (table.schema, table.name) if part)
    columns, marks = ", ".join(map(quote, values)), ", ".join(["%s"] * len(values))
    is_postgres = connection.vendor == "postgresql"
    with connection.cursor() as cursor:

        def execute(statement: str, parameters: Any) -> Any:
            if not is_postgres:
                return connection.connection.execute(statement, parameters)
            cursor.execute(statement.replace("?", "%s"), parameters or None)
            return cursor

        if direct and not is_postgres:
            # Take the write lock, which a transaction that has read can no longer wait for.
            cursor.execute(f"DELETE FROM {name} WHERE 0")
        if (afterwards := direct.publish(execute, name) if direct else None) is None:
            cursor.execute(f"INSERT INTO {name} ({columns}) VALUES ({marks})", [*values.values()])
            afterwards = [f"NOTIFY {CHANNEL}, '{values['namespace']}'"] * (notify and is_postgres)
    for statement in afterwards if connection.in_atomic_block else ():
        connection.on_commit(lambda s=statement: connection.cursor().execute(s), robust=True)


def _bare_url(connection: Any) -> sa.URL:
    if connection.vendor == "sqlite":
        return sa.URL.create("sqlite")
    if connection.vendor == "postgresql":
        return sa.URL.create(f"postgresql+{connection.Database.__name__}")
    raise Unsupported(f"The outbox works on PostgreSQL and SQLite, not {connection.vendor}.")
