"""A news feed. A post is written once, and two groups act on it independently."""

import contextlib
import os

from fastapi import FastAPI
from pydantic import BaseModel, Field
from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from unibus import Bus, Message, Topic
from unibus.outbox import Inbox, Outbox


class Base(DeclarativeBase):
    pass


class Follow(Base):
    __tablename__ = "follows"
    author: Mapped[str] = mapped_column(primary_key=True)
    follower: Mapped[str] = mapped_column(primary_key=True)


class Post(Base):
    __tablename__ = "posts"
    id: Mapped[int] = mapped_column(primary_key=True)
    author: Mapped[str]
    text: Mapped[str]


class FeedItem(Base):
    """The read model: a copy of each post for each follower."""

    __tablename__ = "feed_items"
    id: Mapped[int] = mapped_column(primary_key=True)
    reader: Mapped[str] = mapped_column(index=True)
    author: Mapped[str]
    text: Mapped[str]


class Posted(BaseModel):
    author: str = Field(min_length=1, max_length=100)
    text: str = Field(min_length=1, max_length=1000)


posted = Topic("post.created", Posted, key="author", ordered=True)

engine = create_async_engine(os.environ.get("DATABASE_URL", "sqlite+aiosqlite:///feed.db"))
sessions = async_sessionmaker(engine)
bus = Bus()
outbox, inbox = Outbox(bus, engine), Inbox(bus, engine)


async def followers(session: AsyncSession, author: str) -> list[str]:
    return list(await session.scalars(select(Follow.follower).where(Follow.author == author)))


@bus.subscribe(posted, group="feeds")
@inbox.handler
async def build_feeds(post: Posted, session: AsyncSession) -> None:
    for reader in await followers(session, post.author):
        session.add(FeedItem(reader=reader, author=post.author, text=post.text))


@bus.subscribe(posted, group="notifications")
async def notify(message: Message[Posted]) -> None:
    async with sessions() as session:
        readers = await followers(session, message.payload.author)
    for reader in readers:
        # No transaction covers a push or an email. Give the provider this key, to drop repeats.
        key = f"{message.id}/{reader}"
        print(f"Notify {reader}: {message.payload.author} posted [{key}]", flush=True)


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI):
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    await outbox.create_tables()
    async with outbox.relaying():
        yield
    await engine.dispose()


app = FastAPI(lifespan=lifespan)


@app.put("/users/{follower}/follows/{author}", status_code=204)
async def follow(follower: str, author: str) -> None:
    async with sessions.begin() as session:
        await session.merge(Follow(author=author, follower=follower))


@app.post("/posts", status_code=201)
async def create_post(post: Posted) -> dict[str, str]:
    async with sessions.begin() as session:
        session.add(Post(author=post.author, text=post.text))
        return {"message_id": outbox.add(session, posted, post)}


@app.get("/users/{reader}/feed")
async def feed(reader: str) -> list[Posted]:
    newest = select(FeedItem).where(FeedItem.reader == reader).order_by(FeedItem.id.desc())
    async with sessions() as session:
        items = await session.scalars(newest.limit(50))
        return [Posted(author=item.author, text=item.text) for item in items]
