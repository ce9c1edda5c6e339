"""Sessions with several databases."""

import pytest
import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from unibus import Bus, ConfigError
from unibus.outbox import Outbox

ORDERS, USERS = (sa.Table(name, sa.MetaData()) for name in ("orders", "users"))


@pytest.fixture
async def outbox(tmp_path):
    outbox = Outbox(Bus("memory://"), engine := sa.create_engine(f"sqlite:///{tmp_path}/own"))
    await outbox.create_tables()
    yield outbox
    engine.dispose()


@pytest.mark.parametrize("default", [None, "own", "other"])
async def test_the_row_goes_to_the_outboxs_database_in_the_transaction(outbox, tmp_path, default):
    engines = {
        name: sa.create_engine(f"sqlite:///{tmp_path}/{name}", poolclass=sa.NullPool)
        for name in ("own", "other")
    }
    binds = {ORDERS: engines["own"], USERS: engines["other"]}
    with orm.Session(engines.get(default), binds=binds) as session:
        outbox.add(session, "t", 1)
        session.flush()
        session.rollback()
        id = outbox.add(session, "t", 2)
        session.commit()
    with engines["own"].connect() as connection:
        assert connection.exec_driver_sql("SELECT id FROM unibus_outbox").all() == [(id,)]


async def test_an_async_session_may_have_binds(outbox, tmp_path):
    engine = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/own", poolclass=sa.NullPool)
    async with AsyncSession(binds={ORDERS: engine}) as session, session.begin():
        outbox.add(session, "t", 1)
    assert (await outbox.stats()).ready == 1


async def test_a_session_without_that_database_is_refused_at_once(outbox):
    binds = {table: sa.create_engine("sqlite://") for table in (ORDERS, USERS)}
    with pytest.raises(ConfigError, match="binds"):
        outbox.add(orm.Session(binds=binds), "t", 1)
