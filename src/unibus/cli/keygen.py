"""`unibus keygen`."""

from unibus._codec.cipher import new_key
from unibus.cli.output import out


def keygen() -> None:
    """Print a new key for the setting encryption_keys."""
    out(new_key())
