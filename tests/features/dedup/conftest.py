import uuid

import psycopg
import pytest

from unibus._stores.dedup import store_at
from unibus.driver import Url

# Each server starts once, in the one test process that runs its group.
KINDS = [
    pytest.param(kind, marks=pytest.mark.xdist_group(f"dedup-{kind}"))
    for kind in ("memory", "sqlite", "postgres", "redis")
]


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def store_url(kind, server, tmp_path):
    if kind == "memory":
        return f"memory://{uuid.uuid4().hex}"
    if kind == "sqlite":
        return f"sqlite:///{tmp_path}/new/dedup.db"
    if kind == "redis":
        return server("redis")
    return own_schema(server("postgres"))


def own_schema(url):
    """A URL whose tables are in an empty schema of their own."""
    schema = f"t{uuid.uuid4().hex}"
    with psycopg.connect(url) as connection:
        connection.execute(f"CREATE SCHEMA {schema}")
    return f"{url}?options=-csearch_path%3D{schema}"


@pytest.fixture
async def new_store():
    stores = []

    def new(url):
        stores.append(store_at(Url.parse(url)))
        return stores[-1]

    yield new
    for store in stores:
        await store.close()


@pytest.fixture
def store(new_store, store_url):
    return new_store(store_url)


@pytest.fixture
def entry():
    return uuid.uuid4().hex * 2
