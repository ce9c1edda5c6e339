"""One change at a time to a dedup store, by what it means."""

from unibus._stores.dedup.store import Change


async def claim(store, entry, token, lease):
    (holder,) = await store.write([Change(entry, token, lease)])
    return "granted" if holder == token else "completed" if holder is None else "held"


async def complete(store, entry, window):
    await store.write([Change(entry, None, window)])


async def release(store, entry, token):
    await store.write([Change(entry, token, 0)])
