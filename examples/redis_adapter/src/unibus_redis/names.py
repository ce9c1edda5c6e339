"""The keys. No name contains a colon, so distinct names never share one."""

_PREFIX = "unibus-streams:1"  # The number is the format of all that is stored under it.

GROUP_KEYS = {
    "queue": ("stream", "messages that are ready or being handled"),
    "workers": ("sorted set", "when each worker's lease ends"),
    "parked": ("stream", "messages that wait for a retry"),
    "due": ("sorted set", "when each parked message is due"),
    "dead": ("stream", "dead letters"),
    "trial": ("stream", "notes on messages suspected of killing workers"),
}
"""Each is `TOPIC_KEY:GROUP:SUFFIX`. By suffix: its type, and what it holds."""


def topic_key(namespace: str, topic: str) -> str:
    """Holds the topic's settings. `TOPIC_KEY:groups` lists its groups."""
    return f"{_PREFIX}:{namespace}:{topic}"
