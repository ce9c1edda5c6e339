"""The options of a `sqlite://` URL."""

from typing import Literal

from pydantic import Field

from unibus.driver import Options


class SqliteOptions(Options):
    synchronous: Literal["full", "normal"] = "full"
    """With "normal", a commit survives the death of the process but perhaps not a power cut."""

    history_bytes: int | None = Field(default=None, ge=0, lt=2**62)
    """How much of each topic's newest messages is kept for replay. It is stored with the topic.

    If it is not set, a new topic keeps 1 MiB and an existing one stays as it is.
    """

    poll_interval: float = Field(default=0.05, ge=0.001, le=1)
    """Seconds between looks at whether another process has changed the file, while it is busy."""

    busy_timeout: float = Field(default=5.0, gt=0, le=3600)
    """Seconds to wait for another connection's write lock before reporting it."""
