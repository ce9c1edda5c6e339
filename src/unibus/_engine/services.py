"""The parts of an open bus that its subscribers share."""

from __future__ import annotations

from unibus._engine.connection.backend import Backend
from unibus._engine.connection.connection import Connection
from unibus._engine.connection.side_queues import SideQueues
from unibus._engine.connection.topic_cache import TopicCache
from unibus._engine.publish.publisher import Publisher
from unibus._engine.state.store import StateStore
from unibus._engine.warnings import Warnings
from unibus._stores.blobs import Blobs
from unibus._telemetry import Telemetry
from unibus.settings import Settings


class Services:
    """Opens nothing. Belongs to the event loop that it is made in."""

    def __init__(self, settings: Settings, backend: Backend, telemetry: Telemetry) -> None:
        self.settings = settings
        self.clock = backend.config.clock
        self.telemetry = telemetry
        self.warnings = Warnings(telemetry)
        self.connection = Connection(backend, settings.connect_timeout, self.warnings)
        self.topics = TopicCache(self.connection)
        self.state = StateStore(self.connection)
        self.side_queues = SideQueues(self.connection, self.state.naming)
        self.blobs = Blobs(settings.blob_store, settings) if settings.blob_store else None
        self.publisher = Publisher(self.connection, self.topics, telemetry, self.blobs, settings)
