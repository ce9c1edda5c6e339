"""The tables, and the dependencies that reach them. `python -m shop.database` creates them."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import date
from typing import Annotated

from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from unibus import Bus, Depends
from unibus.outbox import Outbox, add_tables


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[str] = mapped_column(primary_key=True)
    cents: Mapped[int]
    status: Mapped[str] = mapped_column(default="placed")
    report_day: Mapped[date | None]


class Report(Base):
    __tablename__ = "reports"
    day: Mapped[date] = mapped_column(primary_key=True)
    cents: Mapped[int] = mapped_column(default=0)


add_tables(Base.metadata)


async def insert_once(session: AsyncSession, row: Base) -> bool:
    """Begin a transaction with a row, unless its primary key is taken.

    Of several transactions that try at once, the database lets one commit.
    """
    session.add(row)
    try:
        await session.flush()
    except IntegrityError:
        await session.rollback()
        return False
    return True


@asynccontextmanager
async def connect() -> AsyncIterator[AsyncEngine]:
    url = os.environ.get("DATABASE_URL", "sqlite+aiosqlite:///shop.db?timeout=30")
    engine = create_async_engine(url)
    try:
        yield engine
    finally:
        await engine.dispose()


Engine = Annotated[AsyncEngine, Depends(connect, scope="bus")]


async def transaction(engine: Engine) -> AsyncIterator[AsyncSession]:
    """Commits after the handler has returned, and before its message is acknowledged."""
    async with AsyncSession(engine) as session:
        yield session
        await session.commit()


async def relay(bus: Bus, engine: Engine) -> AsyncIterator[Outbox]:
    async with Outbox(bus, engine).relaying() as outbox:
        yield outbox


Session = Annotated[AsyncSession, Depends(transaction)]
Events = Annotated[Outbox, Depends(relay, scope="bus")]


async def create_tables() -> None:
    async with connect() as engine, engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)


if __name__ == "__main__":
    asyncio.run(create_tables())
