"""The options that a URL's query may set."""

from pydantic import Field

from unibus.driver import Options


class RedisOptions(Options):
    poll_interval: float = Field(default=0.25, ge=0.01, le=1)
    """Seconds between an idle worker's looks for due retries and abandoned messages."""
