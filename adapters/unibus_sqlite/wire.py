"""Headers and lists of ids as JSON."""

import json

# Lists go to SQLite as one JSON parameter. A statement for each id would give up the GIL, and
# wait for it, once for each.
encode = json.JSONEncoder(separators=(",", ":")).encode


def decode_headers(text: str) -> dict[str, str]:
    """The headers of a row. One that was edited into nonsense must not block its group."""
    try:
        headers = json.loads(text)
        return {name: v if type(v) is str else encode(v) for name, v in headers.items()}
    except (ValueError, AttributeError, RecursionError):
        return {}
